// expect: the body must return a bundle of tensors or void
#include <reprise/reprise.hpp>

namespace body_returns_no_bundle {

void misuse(const at::Tensor& example) {
  (void)reprise::capture([](const at::Tensor& x) { return x.toString(); }, example);
}

}  // namespace body_returns_no_bundle
