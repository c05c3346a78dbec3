/* A neural network behind a C interface. Callers need neither C++20 nor libtorch's headers.

   The network maps SURROGATE_INPUTS numbers to SURROGATE_OUTPUTS numbers, for many points at once.
   Several threads may use one surrogate at the same time. */
#ifndef SURROGATE_H
#define SURROGATE_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

enum { SURROGATE_INPUTS = 2, SURROGATE_OUTPUTS = 1 };

typedef struct surrogate surrogate;

/* Loads a file from train.py and makes its graphs. Gives NULL if that fails. */
surrogate* surrogate_open(const char* path);

/* Reads x[points][SURROGATE_INPUTS] and writes y[points][SURROGATE_OUTPUTS], which are both in the
   host's memory. Gives 0 once y is complete, and 1 if the call fails. */
int surrogate_run(surrogate* model, const float* x, float* y, int64_t points);

/* How many calls of surrogate_run a CUDA graph has served. */
int64_t surrogate_replays(const surrogate* model);

/* Why the latest failed call on this thread has failed. The text lasts until the next failure. */
const char* surrogate_error(void);

/* Frees the model, which may be NULL. */
void surrogate_close(surrogate* model);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif
