project(
  'reprise-c-interface',
  ['c', 'cpp'],
  meson_version: '>=1.4',
  default_options: ['buildtype=release', 'c_std=c11', 'cpp_std=c++20', 'warning_level=2'],
)

# The dependency is an installed reprise, or a copy in subprojects/reprise. Only this library uses
# it, so the callers are compiled and linked without any of libtorch's flags.
surrogate = shared_library(
  'surrogate',
  'surrogate.cpp',
  dependencies: dependency('reprise'),
  gnu_symbol_visibility: 'hidden',
)

math = meson.get_compiler('c').find_library('m')
executable('c_caller', 'caller.c', link_with: surrogate, dependencies: math)

if add_languages('fortran', required: false, native: false)
  executable('fortran_caller', ['surrogate.f90', 'caller.f90'], link_with: surrogate)
endif
