# A program and files from each release. They are never edited.
foreach release, dependency : {'0.1': plain_program_dep, '0.2': program_dep, '0.3': program_dep}
  program = executable('released_' + release.underscorify(), release / 'program.cpp', dependencies: dependency)
  checkpoints = meson.current_source_dir() / release
  name = 'a program and checkpoints of release ' + release
  test(name, program, args: ['cpu', checkpoints], env: {'CUDA_VISIBLE_DEVICES': ''}, timeout: 120)
  test(name + ' on a GPU', needs_gpu, args: [program, 'cuda', checkpoints], suite: 'gpu', timeout: 120)
endforeach
