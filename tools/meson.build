# Defines program_dep, which every test, example and benchmark is built with.

program_dep = reprise_dep

pch_targets = []
if not get_option('b_pch')
  subdir_done()
endif

# Meson precompiles a header once per target. So one empty target owns it, which gives it the
# same flags as its users, and they include it from that target's private folder.
pch_owner = static_library(
  'pch',
  configure_file(output: 'empty.cpp', command: 'echo', capture: true),
  cpp_pch: 'pch/libtorch.hpp',
  dependencies: program_dep,
  pic: false,
  build_by_default: false,
)
pch = pch_owner.full_path() + '.p' / 'libtorch.hpp'

# Included by every user, so that each waits for the header and is rebuilt after it.
pch_stamp = custom_target(input: pch_owner, output: 'stamp.hpp', command: ['touch', '@OUTPUT@'])
pch_targets += pch_stamp

program_dep = declare_dependency(
  compile_args: [
    cpp.get_id() == 'clang' ? ['-include-pch', pch + '.pch'] : ['-include' + pch],
    '-include' + pch_stamp.full_path(),
  ],
  sources: pch_stamp,
  dependencies: program_dep,
)
