# Python has to export the programs, and a libtorch that is no wheel comes without it.
find_torch = 'import importlib.util, sys; sys.exit(not importlib.util.find_spec("torch"))'
if not has_nativert or run_command(python, '-c', find_torch, check: false).returncode() != 0
  reason = has_nativert ? 'Python has no torch' : 'this libtorch has no nativert'
  test('exported programs', python, args: ['-c', f'print("skipped: @reason@"); exit(77)'])
  subdir_done()
endif

unit_sources += files('programs_test.cpp')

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
