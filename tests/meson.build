doctest_args = get_option('doctest_path') == '' ? [] : ['-isystem' + get_option('doctest_path')]
if not cpp.has_header('doctest/doctest.h', args: doctest_args, required: get_option('tests'))
  subdir_done()
endif
if cpp.get_id() == 'clang'
  # Debian's doctest includes <ciso646>, to which a recent libstdc++ answers with a #warning.
  doctest_args += '-Wno-error=#warnings'
endif

doctest_dep = declare_dependency(
  compile_args: doctest_args,
  link_with: static_library('doctest_main', 'support/main.cpp', cpp_args: doctest_args),
  dependencies: dependency('dl'),
)
test_dep = declare_dependency(
  include_directories: include_directories('.'),
  dependencies: [program_dep, doctest_dep],
)

# Tests run side by side, and idle OpenMP threads spin. Meson would also have malloc fill every
# block, which makes large tensors slow.
test_env = {'OMP_NUM_THREADS': '1', 'MALLOC_PERTURB_': '0'}
test_env += {
  'REPRISE_TEST_SOURCES': meson.project_source_root(),
  'REPRISE_TEST_PYTHON': python.full_path(),
}
if not has_cuda
  test_env += {'CUDA_VISIBLE_DEVICES': ''}
endif
add_test_setup('default', env: test_env, exclude_suites: 'memcheck', is_default: true)
add_test_setup('sanitize', env: test_env)

# An area appends its doctest files to unit_sources, and declares any other test itself. Such a test
# exits with 77 to be skipped. If it needs a GPU, it is in the suite 'gpu' and runs through
# needs_gpu. If it runs alone, it has the priority -1, so that it waits until the others are done.
needs_gpu = find_program('../tools/needs_gpu.py')
unit_sources = []
areas = get_option('test_areas')
if areas.length() == 0
  found_areas = run_command(glob, meson.current_source_dir(), '*/meson.build', check: true)
  areas = found_areas.stdout().replace('/meson.build', '').split()
endif
foreach area : areas
  if area != 'packaging'  # A project of its own, for `tools/dev packaging`.
    subdir(area)
  endif
endforeach

if unit_sources.length() == 0
  subdir_done()
endif

# Each translation unit has to load libtorch's headers, so there are only as many as cores.
groups = get_option('test_groups')
group_size = (unit_sources.length() + groups - 1) / groups
unit_tests = executable(
  'unit_tests',
  unit_sources,
  dependencies: test_dep,
  override_options: group_size < 2 ? {} : {'unity': 'on', 'unity_size': group_size},
)

fs = import('fs')
sanitizer = find_program('compute-sanitizer', dirs: '/usr/local/cuda/bin', required: false)
memcheck_args = [
  ['--tool', 'memcheck'],
  ['--report-api-errors', 'no'],
  ['--error-exitcode', '86'],
  ['--log-file', '/dev/stderr'],  # The standard output is for TAP.
]

foreach source : unit_sources
  file = fs.name(fs.parent(source)) / fs.name(source)
  text = fs.read(source)  # This also makes Meson configure again when the file changes.
  in_file = ['--tap', '--case-sensitive', '--source-file=*/' + file]

  # These cases need graphs that start out plain, so no other process may have stored their kernels.
  store_env = file.endswith('/steps_test.cpp') ? ['REPRISE_CACHE=off'] : []

  # Each isolated case gets a process. The first string after its macro is its name, and for
  # GPU_TEST_WITH_ENV the second is its variable.
  processes = []
  patterns = []
  foreach macro : ['ISOLATED_GPU_TEST', 'GPU_TEST_WITH_ENV']
    foreach part : text.split('\n' + macro)
      if part.startswith('(')
        strings = part.split('"')
        pattern = strings[1].replace(',', '?').replace('*', '?')
        patterns += pattern
        processes += {
          'name': file + ' - ' + strings[1].replace(':', '_'),  # Meson allows no colon there.
          'cases': ['--test-case=' + pattern],
          'env': macro == 'GPU_TEST_WITH_ENV' ? strings[3] : [],
          'suite': ['unit', 'gpu'],
          'timeout': 120,
          'priority': 1,
        }
      endif
    endforeach
  endforeach

  # All other cases share a process, in which those that need no GPU come first. An isolated case
  # that was missed above ends up here too, where it fails for not being alone. The files with the
  # most GPU cases start first, so that no long one is left for the end.
  gpu_cases = text.split('\nGPU_TEST(').length() - 1
  processes += {
    'name': file,
    'cases': ['--order-by=suite', '--test-case-exclude=' + ','.join(patterns)],
    'env': [],
    'suite': ['unit'],
    'timeout': 300,
    'priority': gpu_cases,
  }

  # compute-sanitizer fails on a process that does not use CUDA.
  is_gpu_kernel_test = file.startswith('kernel/') and gpu_cases > 0
  wants_memcheck = is_gpu_kernel_test or (file.contains('staging') and file.endswith('_test.cpp'))
  foreach process : processes
    test(
      process['name'],
      unit_tests,
      args: [in_file, process['cases']],
      env: store_env + process['env'],
      suite: process['suite'],
      timeout: process['timeout'],
      priority: process['priority'],
      protocol: 'tap',
    )
    if wants_memcheck and sanitizer.found()
      test(
        process['name'] + ' [memcheck]',
        sanitizer,
        args: [memcheck_args, unit_tests, in_file, process['cases'], '--test-suite=gpu,gpu-isolated'],
        env: process['env'],
        suite: ['unit', 'gpu', 'memcheck'],
        timeout: 3 * process['timeout'],
        priority: 100,
        protocol: 'tap',
      )
    endif
  endforeach

  if file.startswith('graph/')
    test(
      file + ' [expandable]',
      unit_tests,
      args: [in_file, '--test-suite=gpu'],
      env: store_env + ['PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True'],
      suite: ['unit', 'gpu', 'expandable'],
      timeout: 300,
      priority: gpu_cases,
      protocol: 'tap',
    )
  endif
endforeach
