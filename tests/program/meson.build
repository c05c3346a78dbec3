unit_sources += files('passes_test.cpp', 'source_test.cpp', 'view_test.cpp')
