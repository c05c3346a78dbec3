# Defines program_dep, which tests, examples and benchmarks are built with, and plain_program_dep,
# for those that test the default: all of reprise compiled in each file.

plain_program_dep = header_only_dep

pch_targets = []
if get_option('b_pch')
  # Meson precompiles a header once per target. So one empty target owns it, which gives it the
  # same flags as its users, and they include it from that target's private folder.
  pch_owner = static_library(
    'pch',
    configure_file(output: 'empty.cpp', command: 'echo', capture: true),
    cpp_pch: 'pch/libtorch.hpp',
    dependencies: plain_program_dep,
    pic: false,
    build_by_default: false,
  )
  pch = pch_owner.full_path() + '.p' / 'libtorch.hpp'

  # Included by every user, so that each waits for the header and is rebuilt after it.
  pch_stamp = custom_target(input: pch_owner, output: 'stamp.hpp', command: ['touch', '@OUTPUT@'])
  pch_targets += pch_stamp

  plain_program_dep = declare_dependency(
    compile_args: [
      cpp.get_id() == 'clang' ? ['-include-pch', pch + '.pch'] : ['-include' + pch],
      '-include' + pch_stamp.full_path(),
    ],
    sources: pch_stamp,
    dependencies: plain_program_dep,
  )
endif

# This adds separate compilation alone, without the precompiled header.
compiled_once_dep = declare_dependency()
if get_option('separate_compilation').allowed()
  compiled_once_dep = declare_dependency(
    compile_args: separate_arg,
    link_with: static_library(
      'impl',
      'impl.cpp',
      cpp_args: separate_arg,
      dependencies: plain_program_dep,
      pic: false,
      build_by_default: false,
    ),
  )
endif
program_dep = declare_dependency(dependencies: [compiled_once_dep, plain_program_dep])

# From libtorch 2.12 on, the wheels have nativert's header but not its code.
has_nativert = cpp.links(
  '''namespace torch::nativert { struct ModelRunnerHandle { ~ModelRunnerHandle(); }; }
  int main() { torch::nativert::ModelRunnerHandle handle; }''',
  dependencies: libtorch_dep,
  name: 'nativert',
)

subdir('bridge')
