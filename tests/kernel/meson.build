unit_sources += files('compile_test.cpp', 'launch_test.cpp', 'snippet_test.cpp')

if has_cuda
  # The first test takes minutes on one core, so it starts before all others. The second runs
  # alone at the end and uses the same folder, so it has nothing left to build.
  extension_args = [
    files('extension.py'),
    meson.current_build_dir() / 'extension',
    findings['root'],
    findings['cuda_version'],
  ]
  test('the extension builds with nvcc', python, args: extension_args, priority: 200, timeout: 900)
  test(
    'the extension equals its CPU reference',
    needs_gpu,
    args: [python.full_path(), extension_args, '--run'],
    suite: 'gpu',
    is_parallel: false,
    priority: -1,
    timeout: 900,
  )
endif
