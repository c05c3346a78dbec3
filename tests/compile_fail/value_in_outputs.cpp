// expect: a Value cannot be an output, so return its tensor() instead
#include <reprise/reprise.hpp>

namespace value_in_outputs {

struct Out {
  at::Tensor y;
  reprise::Value<float> scale;
};

void misuse(const at::Tensor& example) {
  (void)reprise::capture([](const at::Tensor& x) { return Out{x + 1, 2.0F}; }, example);
}

}  // namespace value_in_outputs
