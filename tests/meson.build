doctest_args = get_option('doctest_path') == '' ? [] : ['-isystem' + get_option('doctest_path')]
if not cpp.has_header('doctest/doctest.h', args: doctest_args, required: get_option('tests'))
  subdir_done()
endif
if cpp.get_id() == 'clang'
  # Debian's doctest includes <ciso646>, to which a recent libstdc++ answers with a #warning.
  doctest_args += '-Wno-error=#warnings'
endif

doctest_dep = declare_dependency(
  compile_args: doctest_args,
  link_with: static_library('doctest_main', 'support/main.cpp', cpp_args: doctest_args),
)
test_dep = declare_dependency(
  include_directories: include_directories('.'),
  dependencies: [program_dep, doctest_dep],
)

# An area appends its doctest files to unit_sources, and declares any other test itself: in suite
# 'gpu' if it needs one, and exiting with 77 to skip.
unit_sources = []
areas = get_option('test_areas')
if areas.length() == 0
  found_areas = run_command(glob, meson.current_source_dir(), '*/meson.build', check: true)
  areas = found_areas.stdout().replace('/meson.build', '').split()
endif
foreach area : areas
  if area != 'packaging'  # A project of its own, for `tools/dev packaging`.
    subdir(area)
  endif
endforeach

if unit_sources.length() > 0
  # Each translation unit has to load libtorch's headers, so there are only as many as cores.
  groups = get_option('test_groups')
  group_size = (unit_sources.length() + groups - 1) / groups
  unit_tests = executable(
    'unit_tests',
    unit_sources,
    dependencies: test_dep,
    override_options: group_size < 2 ? {} : {'unity': 'on', 'unity_size': group_size},
  )
  test('unit', python, args: [files('../tools/run_tests.py'), unit_tests], suite: 'doctest', timeout: 0)
endif
