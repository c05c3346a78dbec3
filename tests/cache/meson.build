unit_sources += files(
  'budget_test.cpp',
  'padding_check_test.cpp',
  'policy_test.cpp',
  'stride_check_test.cpp',
  'table_test.cpp',
)
