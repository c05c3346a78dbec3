// expect: the body must return a bundle of tensors or void
#include <reprise/reprise.hpp>

void misuse(const at::Tensor& example) {
  (void)reprise::capture([](const at::Tensor& x) { return x.toString(); }, example);
}
