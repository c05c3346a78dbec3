unit_sources += files('bundle_test.cpp', 'containers_test.cpp', 'stream_test.cpp')

result_modes = []
foreach standard : ['c++20', 'c++23']
  result_modes += static_library(
    'result_' + standard.underscorify(),
    'result_modes.cpp',
    dependencies: [header_only_dep, doctest_dep],
    override_options: {'cpp_std': standard, 'optimization': '0'},
  )
endforeach
test(
  'results behave in C++20 and C++23 files of one program',
  executable('result_modes', link_whole: result_modes, dependencies: [header_only_dep, doctest_dep]),
)
