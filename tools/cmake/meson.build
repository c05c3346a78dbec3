cmake_dir = get_option('datadir') / 'cmake' / 'reprise'
configure_file(
  input: 'repriseConfig.cmake.in',
  output: 'repriseConfig.cmake',
  format: 'cmake@',
  configuration: {
    'INCLUDE_DIR': import('fs').relative_to(
      get_option('prefix') / get_option('includedir'),
      get_option('prefix') / cmake_dir,
    ),
  },
  install_dir: cmake_dir,
)
configure_file(
  input: 'repriseConfigVersion.cmake.in',
  output: 'repriseConfigVersion.cmake',
  format: 'cmake@',
  configuration: {'VERSION': meson.project_version()},
  install_dir: cmake_dir,
)
install_data(probe_script, install_dir: cmake_dir)
