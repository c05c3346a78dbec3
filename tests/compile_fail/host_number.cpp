// expect: a graph would freeze a host number in a bundle: wrap it in reprise::Value
#include <reprise/reprise.hpp>

namespace host_number {

struct In {
  at::Tensor x;
  float scale;
};

void misuse(const In& example) {
  (void)reprise::capture([](const In& in) { return in.x * in.scale; }, example);
}

}  // namespace host_number
