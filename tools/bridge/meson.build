# The Python module reprise_bridge, for tests and benchmarks. It is slow to compile and is of
# use only with a GPU, so nothing depends on it: tools/dev builds the target `bridge` on demand.

bridge_folder = meson.current_build_dir()

python_headers = run_command(
  python,
  '-c', 'import sysconfig; print(sysconfig.get_path("include"))',
  check: true,
).stdout().strip()
libtorch_python = findings['root'] / 'lib/libtorch_python.so'

fs = import('fs')
if fs.is_file(python_headers / 'Python.h') and fs.is_file(libtorch_python)
  # The precompiled header and tools/impl.cpp are not position-independent, so it uses neither.
  bridge = shared_module(
    'reprise_bridge',
    'bridge.cpp',
    name_prefix: '',
    cpp_args: '-isystem' + python_headers,
    link_args: libtorch_python,
    dependencies: header_only_dep,
    build_by_default: false,
  )
  alias_target('bridge', bridge)
endif
