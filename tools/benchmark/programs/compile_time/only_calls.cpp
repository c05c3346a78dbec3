// As with_reprise.cpp, for a graph that another file has captured.
#include <torch/torch.h>

#include HEADER

at::Tensor run(const reprise::GraphExec<at::Tensor, at::Tensor>& exec, const at::Tensor& batch) {
  return reprise::or_throw(exec(batch));
}
