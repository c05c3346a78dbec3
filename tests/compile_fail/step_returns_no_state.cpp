// expect: `step` must take the state, and return the next one
#include <reprise/reprise.hpp>

namespace step_returns_no_state {

void misuse(const at::Tensor& x) {
  reprise::while_loop([](const at::Tensor& y) { return y > 0; },
                      [](const at::Tensor& y) { y.sub_(1); }, x, 10);
}

}  // namespace step_returns_no_state
