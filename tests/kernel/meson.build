unit_sources += files('compile_test.cpp', 'launch_test.cpp', 'snippet_test.cpp')

if has_cuda
  # Both use one folder, so the second has nothing left to build.
  extension_args = [
    files('extension.py'),
    meson.current_build_dir() / 'extension',
    findings['root'],
    findings['cuda_version'],
  ]
  test('the extension builds with nvcc', python, args: extension_args, is_parallel: false, timeout: 0)
  test(
    'the extension equals its CPU reference',
    python,
    args: [extension_args, '--run'],
    suite: 'gpu',
    is_parallel: false,
    timeout: 0,
  )
endif
