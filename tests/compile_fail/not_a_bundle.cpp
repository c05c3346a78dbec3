// expect: a bundle is an at::Tensor, TensorOf, Value, InPlace, IValue, c10::List or c10::Dict
#include <reprise/reprise.hpp>

namespace not_a_bundle {

struct In {
  const at::Tensor& x;
};

void misuse(const In& example) {
  (void)reprise::capture([](const In& in) { return in.x + 1; }, example);
}

}  // namespace not_a_bundle
