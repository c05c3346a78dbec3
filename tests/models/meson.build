# Each example exits with a failure unless what it claims is true.
no_gpu = {'CUDA_VISIBLE_DEVICES': ''}
foreach name : ['quickstart', 'check_on_cpu', 'generate', 'molecular_dynamics', 'solve_orbits', 'solve_poisson', 'tutorial']
  test('example ' + name + ' without a GPU', examples[name], env: no_gpu, timeout: 120)
endforeach
foreach name : ['quickstart', 'decode', 'generate', 'molecular_dynamics', 'server', 'solve_orbits', 'solve_poisson', 'tutorial']
  test('example ' + name, needs_gpu, args: examples[name], suite: 'gpu', timeout: 120)
endforeach
test(
  'example torchscript explains bad arguments',
  python,
  args: [files('bad_arguments.py'), examples['torchscript']],
  timeout: 120,
)
test(
  'example generate equals transformers',
  python,
  args: [files('run_generate.py'), examples['generate']],
  env: no_gpu,
  timeout: 120,
)

serving = executable('serving_snippets', '../../docs/snippets/serving.cpp', dependencies: program_dep)
test('serving snippets without a GPU', serving, env: no_gpu, timeout: 120)
test('serving snippets', needs_gpu, args: serving, suite: 'gpu', timeout: 120)

run_models = [files('run_models.py'), meson.project_build_root() / 'examples']
test(
  'check finds no obstacle in real architectures',
  python,
  args: [run_models, 'shufflenet', 'llama', '--models', meson.current_build_dir() / 'cpu'],
  depends: examples['torchscript'],
  env: no_gpu,
  priority: 50,
  timeout: 300,
)
test(
  'real architectures replay equal to eager',
  needs_gpu,
  args: [python.full_path(), run_models],
  depends: [examples['torchscript'], examples['aoti']],
  suite: 'gpu',
  priority: 100,
  timeout: 900,
)

# The first test builds, so it starts early. The others run alone at the end, in the same folder.
c_interface = [files('c_interface.py'), meson.current_build_dir() / 'c_interface', findings['root']]
test(
  'the C interface serves C without a GPU',
  python,
  args: [c_interface, 'c_caller'],
  env: no_gpu,
  priority: 200,
  timeout: 900,
)
test(
  'the C interface serves Fortran',
  python,
  args: [c_interface, 'fortran_caller'],
  is_parallel: false,
  priority: -1,
  timeout: 900,
)
test(
  'the C interface serves C from graphs',
  needs_gpu,
  args: [python.full_path(), c_interface, 'c_caller'],
  suite: 'gpu',
  is_parallel: false,
  priority: -1,
  timeout: 900,
)
