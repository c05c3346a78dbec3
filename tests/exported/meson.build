# Python has to export the programs, and a libtorch that is no wheel comes without it.
find_torch = 'import importlib.util, sys; sys.exit(not importlib.util.find_spec("torch"))'
if run_command(python, '-c', find_torch, check: false).returncode() == 0
  unit_sources += files('programs_test.cpp')
else
  test('exported programs', python, args: ['-c', 'print("skipped: Python has no torch"); exit(77)'])
endif

foreach name : ['embed', 'continue_text']
  run_example = [files('run_example.py'), examples[name]]
  test(
    'example ' + name + ' equals Python with trained weights',
    python,
    args: [run_example, '--trained'],
    timeout: 600,
  )
  test(
    'example ' + name + ' replays',
    needs_gpu,
    args: [python.full_path(), run_example],
    suite: 'gpu',
    priority: 50,
    timeout: 600,
  )
endforeach
