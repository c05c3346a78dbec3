// Stands in for libcuda.so.1, so that results_test.py decides whether there seems to be a GPU.

#include <cstdlib>

extern "C" {

int cuInit(unsigned) { return std::getenv("FAKE_GPU") != nullptr ? 0 : 100; }

int cuDeviceGetCount(int* count) {
  *count = 1;
  return 0;
}

int cuDeviceComputeCapability(int* major, int* minor, int) {
  *major = 9;
  *minor = 0;
  return 0;
}
}
