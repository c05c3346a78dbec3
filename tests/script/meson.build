unit_sources += files(
  'autograd_test.cpp',
  'flow_test.cpp',
  'following_test.cpp',
  'random_bodies_test.cpp',
)
