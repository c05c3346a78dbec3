/* Calls the surrogate from C, and compares it with the function that it has learnt. */
#include <math.h>
#include <stdio.h>

#include "surrogate.h"

enum { STEPS = 50, MOST_POINTS = 1000 };

static int fail(surrogate* model) {
  fprintf(stderr, "%s\n", surrogate_error());
  surrogate_close(model);
  return 1;
}

int main(int argc, char** argv) {
  if (argc != 2) {
    fprintf(stderr, "usage: c_caller FILE\nTo make the file, run train.py FILE\n");
    return 2;
  }
  surrogate* model = surrogate_open(argv[1]);
  if (model == NULL) return fail(model);

  static float x[MOST_POINTS][SURROGATE_INPUTS], y[MOST_POINTS][SURROGATE_OUTPUTS];
  int wrong = 0;
  for (int step = 1; step <= STEPS; ++step) {
    const int points = step * MOST_POINTS / STEPS;
    for (int i = 0; i < points; ++i) {
      x[i][0] = (float)i / (float)points;
      x[i][1] = (float)step / STEPS;
    }
    if (surrogate_run(model, &x[0][0], &y[0][0], points) != 0) return fail(model);
    for (int i = 0; i < points; ++i) {
      if (!(fabsf(y[i][0] - sinf(3 * x[i][0]) * x[i][1]) < 0.05F)) ++wrong;
    }
  }
  printf("C: %d wrong values, %d replays in %d calls\n", wrong, (int)surrogate_replays(model), STEPS);
  surrogate_close(model);
  return wrong == 0 ? 0 : 1;
}
