# Without the precompiled header, which is built for programs.
hidden = {'dependencies': header_only_dep, 'gnu_symbol_visibility': 'inlineshidden'}
one_copy = static_library('one_copy', 'library.cpp', pic: true, kwargs: hidden)
copies = []
foreach name : ['first', 'second']
  copies += shared_library(
    name,
    'entry.cpp',
    cpp_args: '-DENTRY=' + name,
    link_whole: one_copy,
    kwargs: hidden,
  )
endforeach

two_libraries = executable(
  'two_libraries',
  'main.cpp',
  link_with: copies,
  include_directories: '../..',
  dependencies: [plain_program_dep, doctest_dep],
)
test('two shared libraries', two_libraries, args: '--test-suite-exclude=gpu,other-release', timeout: 120)
test('a library of another release', two_libraries, args: '--test-suite=other-release', timeout: 120)
test('two shared libraries on a GPU', needs_gpu, args: [two_libraries, '--test-suite=gpu'], suite: 'gpu', timeout: 120)
