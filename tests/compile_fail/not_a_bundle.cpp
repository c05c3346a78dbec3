// expect: a bundle is an at::Tensor, TensorOf, Value or InPlace, or a tuple
#include <reprise/reprise.hpp>

namespace not_a_bundle {

struct In {
  const at::Tensor& x;
};

void misuse(const In& example) {
  (void)reprise::capture([](const In& in) { return in.x + 1; }, example);
}

}  // namespace not_a_bundle
