// One contender's latency on one inference workload.
#include "with_reprise.hpp"
#include "workloads.hpp"

int main(int argc, char** argv) {
  return bench::Contender::main(argc, argv, [](bench::Contender& self) {
    const at::NoGradGuard no_grad;
    const auto [body, random_inputs] =
        self.name == "hand-written bmm" ? bench::ensemble_forces(true)
                                        : bench::workload_named(self.workload, self.model_folder);
    const auto batches = bench::seeded_batches(random_inputs);
    // libtorch's own first calls: library handles, cuDNN's plans, TorchScript's fusion.
    for (int i = 0; i < 5; ++i) body(batches[0]);

    self.wait_until_alone();
    const bench::Body run = bench::entered(self, body, batches);
    self.compete(run(batches[0]), bench::in_rotation(run, batches));
  });
}
