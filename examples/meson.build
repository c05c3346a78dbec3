# Each .cpp file here is a program. Two of them are left out if libtorch has no nativert.
examples = {}
foreach file : run_command(glob, meson.current_source_dir(), '*.cpp', check: true).stdout().split()
  name = file.substring(0, -4)
  if has_nativert or name not in ['embed', 'continue_text']
    examples += {name: executable(name, file, dependencies: program_dep, build_by_default: false)}
  endif
endforeach
