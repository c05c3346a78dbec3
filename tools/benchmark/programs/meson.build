# Each .cpp file here is a program. All compare with a hand-written CUDA graph.
benchmarks = {}
if not has_cuda
  subdir_done()
endif
foreach file : run_command(glob, meson.current_source_dir(), '*.cpp', check: true).stdout().split()
  name = file.substring(0, -4)
  benchmarks += {
    name: executable(
      name,
      file,
      cpp_args: has_nativert ? [] : '-DWITHOUT_NATIVERT',
      dependencies: program_dep,
      build_by_default: false,
    ),
  }
endforeach
