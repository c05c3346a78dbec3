unit_sources += files('folds_test.cpp', 'hoisting_test.cpp', 'operand_copies_test.cpp', 'passes_test.cpp', 'planning_test.cpp', 'source_test.cpp', 'tactics_test.cpp', 'view_test.cpp')
