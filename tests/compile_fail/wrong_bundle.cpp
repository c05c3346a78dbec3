// expect: this graph was made for another bundle type
#include <reprise/reprise.hpp>

namespace wrong_bundle {

struct In {
  at::Tensor x;
};
struct Other {
  at::Tensor x;
};

void misuse(reprise::GraphExec<In, at::Tensor>& exec, const Other& other) { (void)exec(other); }

}  // namespace wrong_bundle
