misbehaving = executable('misbehaving', 'misbehaving.cpp', dependencies: doctest_dep)
fake_driver = shared_library('cuda', 'fake_driver.cpp', soversion: '1')

foreach name : ['probe', 'results', 'checks', 'bench', 'inductor']
  test(
    'tools/@0@_test.py'.format(name),
    python,
    args: files(name + '_test.py'),
    env: {
      'PYTHONPATH': meson.project_source_root() / 'tools',
      'MISBEHAVING': misbehaving.full_path(),
      'FAKE_DRIVER': fake_driver.full_path(),
    },
    depends: name == 'results' ? [misbehaving, fake_driver] : [],
    timeout: 120,
  )
endforeach

test('each folder of the headers includes only those above it', python, args: files('../../tools/check_layers.py'))
test('the docs have true excerpts and links', python, args: files('../../tools/check_docs.py'))

# Files that are compiled only for their diagnostics. Their targets are never built: they are
# there to put the right command for each file into compile_commands.json.
check_source = files('../../tools/check_source.py')
foreach folder, arguments : {'tests/compile_fail': ['--fails'], 'docs/snippets': []}
  found = run_command(glob, meson.project_source_root(), folder / '*.cpp', check: true)
  sources = []
  foreach name : found.stdout().split()
    sources += files('../..' / name)
  endforeach
  static_library(folder.underscorify(), sources, dependencies: program_dep, pic: false, build_by_default: false)
  test(
    folder,
    python,
    args: [check_source, meson.project_build_root(), sources, arguments],
    depends: pch_targets,
    priority: 50,
    timeout: 300,
  )
endforeach
