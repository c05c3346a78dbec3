unit_sources += files('checks_test.cpp', 'policy_test.cpp', 'table_test.cpp')
