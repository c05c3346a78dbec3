unit_sources += files('background_test.cpp', 'store_test.cpp')

processes = executable('processes', 'processes.cpp', dependencies: program_dep)
test('processes that share a kernel store', needs_gpu, args: processes, suite: 'gpu', timeout: 240)
