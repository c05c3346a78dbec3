# The suite `bridge` has tools/dev build the Python bridge, if there is a GPU to use it.
test(
  'samples/run_samples.py',
  needs_gpu,
  args: [
    python.full_path(),
    files('run_samples.py'),
    ['--build-dir', meson.project_build_root()],
    ['--details', meson.current_build_dir() / 'samples.jsonl'],
  ],
  suite: ['gpu', 'bridge'],
  is_parallel: false,
  priority: -1,
  timeout: 900,
)

foreach name : ['atomics', 'compare', 'verdicts', 'workers']
  test('samples/@0@_test.py'.format(name), python, args: files(name + '_test.py'), timeout: 120)
endforeach
