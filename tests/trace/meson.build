unit_sources += files(
  'attribution_test.cpp',
  'check_test.cpp',
  'compare_test.cpp',
  'dependencies_test.cpp',
  'fft_test.cpp',
  'marks_test.cpp',
  'obstacles_test.cpp',
  'paged_copy_test.cpp',
  'rollback_test.cpp',
  'subgraph_test.cpp',
)

# This program does without the precompiled header, which has no line tables. It uses separate
# compilation, since addr2line can take half a minute to read the tables for all of reprise.
call_site = executable(
  'call_site',
  'call_site.cpp',
  cpp_args: '-g1',
  include_directories: '..',
  dependencies: [compiled_once_dep, header_only_dep, doctest_dep],
)
test('call sites', call_site, args: '--test-suite-exclude=gpu', timeout: 120)
test('call sites on a GPU', needs_gpu, args: [call_site, '--test-suite=gpu'], suite: 'gpu', timeout: 120)
