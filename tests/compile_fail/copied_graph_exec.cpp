// expect: a GraphExec cannot be copied, so move it
#include <reprise/reprise.hpp>

using Exec = reprise::GraphExec<at::Tensor, at::Tensor>;

Exec misuse(const Exec& exec) { return exec; }
