unit_sources += files(
  'autograd_test.cpp',
  'budget_test.cpp',
  'messages_test.cpp',
  'padding_check_test.cpp',
  'pieces_test.cpp',
  'policy_test.cpp',
  'snapshots_test.cpp',
  'table_test.cpp',
)
