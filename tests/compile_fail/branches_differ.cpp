// expect: both branches must return the same bundle, or nothing
#include <reprise/reprise.hpp>

namespace branches_differ {

void misuse(const at::Tensor& x) {
  reprise::cond(x > 0, [&] { return x + 1; }, [] {});
}

}  // namespace branches_differ
