// expect: a bundle is an at::Tensor, TensorOf, Value or InPlace, or a tuple
#include <reprise/reprise.hpp>

struct In {
  const at::Tensor& x;
};

void misuse(const In& example) {
  (void)reprise::capture([](const In& in) { return in.x + 1; }, example);
}
