unit_sources += files('call_checks_test.cpp', 'copy_table_test.cpp', 'guards_test.cpp')
