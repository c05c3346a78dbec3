# A program and files from each release. They are never edited.
program = executable('released_0_1', '0.1/program.cpp', dependencies: plain_program_dep)
checkpoints = meson.current_source_dir() / '0.1'
test(
  'a program and checkpoints of release 0.1',
  program,
  args: ['cpu', checkpoints],
  env: {'CUDA_VISIBLE_DEVICES': ''},
  timeout: 120,
)
test('a program and checkpoints of release 0.1 on a GPU', program, args: ['cuda', checkpoints], suite: 'gpu', timeout: 120)
