# Each .cpp file here is a program.
benchmarks = {}
foreach file : run_command(glob, meson.current_source_dir(), '*.cpp', check: true).stdout().split()
  name = file.substring(0, -4)
  benchmarks += {name: executable(name, file, dependencies: program_dep, build_by_default: false)}
endforeach
