// What one contender's call costs the host. Workloads are host_N and back_to_back_N, for N inputs.
#include "ten_kernels.hpp"
#include "with_reprise.hpp"

int main(int argc, char** argv) {
  return bench::Contender::main(argc, argv, [](bench::Contender& self) {
    const size_t inputs = std::stoul(self.workload.substr(self.workload.rfind('_') + 1));
    const auto timing =
        self.workload.starts_with("host") ? bench::Timing::host : bench::Timing::back_to_back;
    const auto batches = bench::seeded_batches([&] { return bench::random_tensors(inputs); });

    self.wait_until_alone();
    if (self.name == "bare launch") {
      bench::HandWritten hand{bench::ten_kernels, batches.back()};
      const auto launch = [graph = hand.graph().raw_cuda_graph_exec(),
                           stream = c10::cuda::getCurrentCUDAStream().stream()] {
        C10_CUDA_CHECK(cudaGraphLaunch(graph, stream));
      };
      self.compete(hand(batches[0]), launch, timing);
    } else {
      const bench::Body run = bench::entered(self, bench::ten_kernels, batches);
      self.compete(run(batches[0]), bench::in_rotation(run, batches), timing);
    }
  });
}
