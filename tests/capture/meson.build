unit_sources += files('plan_test.cpp')
