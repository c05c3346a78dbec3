project('consumer', 'cpp', default_options: ['cpp_std=c++20'])

libtorch = dependency('libtorch')
reprise = dependency('reprise', version: '>=0.1')
assert(reprise.get_variable('root') == libtorch.get_variable('root'))

executable('consumer', 'consumer.cpp', dependencies: [libtorch, reprise])
