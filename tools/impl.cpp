// Compiled once for all tests, examples and benchmarks.

#include "reprise/impl.hpp"
