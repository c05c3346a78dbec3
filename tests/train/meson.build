unit_sources += files(
  'distributed_test.cpp',
  'fast_training_test.cpp',
  'loops_test.cpp',
  'optimizers_test.cpp',
  'step_test.cpp',
  'updates_test.cpp',
)

# Each example exits with a failure unless what it claims is true.
foreach ranks : ['1', '2']
  name = 'example train_digits' + (ranks == '1' ? '' : ' under torchrun')
  run_digits = [files('run_digits.py'), examples['train_digits'], ranks]
  test(
    name + ' without a GPU',
    python,
    args: run_digits,
    env: {'CUDA_VISIBLE_DEVICES': ''},
    timeout: 300,
  )
  test(name, needs_gpu, args: [python.full_path(), run_digits], suite: 'gpu', priority: 50, timeout: 300)
endforeach
test('example train_surrogate', needs_gpu, args: examples['train_surrogate'], suite: 'gpu', timeout: 120)
test(
  'example train_gan without a GPU',
  examples['train_gan'],
  env: {'CUDA_VISIBLE_DEVICES': ''},
  timeout: 120,
)
test('example train_gan', needs_gpu, args: examples['train_gan'], suite: 'gpu', timeout: 120)
