project(
  'reprise-extension',
  ['cpp', 'cuda'],
  meson_version: '>=1.4',
  default_options: ['buildtype=release', 'cpp_std=c++20', 'cuda_std=c++20'],
)

# An installed reprise, or a copy in subprojects/reprise. It brings libtorch with it.
reprise = dependency('reprise')

executable(
  'detect',
  ['detect.cu', 'nms.cu'],
  dependencies: reprise,
  cuda_args: ['--expt-relaxed-constexpr'],
  link_language: 'cpp',
)
