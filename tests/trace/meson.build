unit_sources += files('check_test.cpp', 'dependencies_test.cpp')
