// expect: a GraphExec cannot be copied, so move it
#include <reprise/reprise.hpp>

namespace copied_graph_exec {

using Exec = reprise::GraphExec<at::Tensor, at::Tensor>;

Exec misuse(const Exec& exec) { return exec; }

}  // namespace copied_graph_exec
