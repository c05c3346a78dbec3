// Trains a surrogate while a simulation runs. The simulation owns its memory and its stream, as a
// solver would; the step reads that memory in place, on that stream, and the host need not wait.

#include <torch/torch.h>

#include <iostream>

#include "reprise/kernel.hpp"
#include "reprise/train.hpp"

constexpr int skipped = 77;

#if REPRISE_HAS_CUDA
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>

namespace {

namespace nn = torch::nn;

constexpr int rings = 128;
constexpr int cells = 64;

// Burgers' equation in a steady wind, one ring to a block. Each call stirs the flow, keeps it as
// `before`, and advances it by twenty time steps.
constexpr const char* solver_source = R"(
__global__ void advance(float* before, float* flow, int time) {
  __shared__ float u[64];
  const int cell = threadIdx.x, index = blockIdx.x * 64 + cell;
  float value = 0.7f * flow[index];
  unsigned hash = time * 7919u + blockIdx.x;
  for (int wave = 1; wave <= 4; ++wave) {
    hash = (hash ^ (hash >> 15)) * 2654435761u + 1u;
    value += 0.2f * sinf(6.2831853f * (wave * cell / 64.f + (hash >> 8) / 16777216.f));
  }
  before[index] = value;
  for (int step = 0; step < 20; ++step) {
    u[cell] = value;
    __syncthreads();
    const float left = u[(cell + 63) % 64], right = u[(cell + 1) % 64];
    value += 0.1f * (left - 2 * value + right - (1 + value) * (right - left) / 2);
    __syncthreads();
  }
  flow[index] = value;
})";

struct Simulation {
  Simulation() {
    constexpr std::size_t bytes = sizeof(float) * rings * cells;
    C10_CUDA_CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    C10_CUDA_CHECK(cudaMalloc(&before, bytes));
    C10_CUDA_CHECK(cudaMalloc(&flow, bytes));
    C10_CUDA_CHECK(cudaMemsetAsync(flow, 0, bytes, stream));
  }
  Simulation(const Simulation&) = delete;
  Simulation& operator=(const Simulation&) = delete;
  ~Simulation() {
    (void)cudaFree(before);
    (void)cudaFree(flow);
    (void)cudaStreamDestroy(stream);
  }

  cudaStream_t stream = nullptr;
  float* before = nullptr;
  float* flow = nullptr;
};

struct Fields {
  reprise::InPlace before, after;
};

struct Losses {
  at::Tensor surrogate;    // The first output is the loss.
  at::Tensor persistence;  // Of predicting that nothing changes.
};

int run() {
  const auto solver =
      reprise::or_throw(reprise::Kernel<float*, float*, int>::compile(solver_source, "advance"));
  const Simulation simulation;
  torch::manual_seed(0);
  nn::Sequential model{
      nn::Conv1d{nn::Conv1dOptions{1, 32, 13}.padding(6).padding_mode(torch::kCircular)},
      nn::GELU{}, nn::Conv1d{32, 1, 1}};
  model->to(at::kCUDA);
  reprise::Adam optimizer(model->parameters(), torch::optim::AdamOptions(1e-2));
  torch::optim::StepLR schedule{optimizer, 500, 0.5};

  const auto view = [](float* field) {
    return at::from_blob(field, {rings, 1, cells}, at::device(at::kCUDA));
  };
  const Fields fields{view(simulation.before), view(simulation.flow)};
  auto step = reprise::train_step<Fields>(
      [&](const Fields& in) {
        const at::Tensor change = in.after.tensor() - in.before.tensor();
        return Losses{at::mse_loss(model->forward(in.before.tensor()), change),
                      change.square().mean()};
      },
      optimizer);
  const reprise::StreamScope scope{c10::cuda::getStreamFromExternal(simulation.stream, 0)};

  double error = 1;
  for (int time = 1; time <= 2000; ++time) {
    reprise::or_throw(solver.launch({rings, cells}, simulation.before, simulation.flow, time));
    const Losses losses = reprise::or_throw(step(fields));
    schedule.step();
    if (time % 250 != 0) continue;
    error = (losses.surrogate / losses.persistence).item<double>();  // Only this waits.
    std::cout << "time " << time << ": squared error " << 100 * error << "% of the change\n";
  }
  std::cout << step.stats().captures << " graph, " << step.stats().replays << " replays\n";
  if (error < 0.02) return 0;
  std::cerr << "the surrogate's error is not below 2%\n";
  return 1;
}

}  // namespace
#endif

int main() {
#if REPRISE_HAS_CUDA
  try {
    if (torch::cuda::is_available()) return run();
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
#endif
  std::cout << "skipped: the simulation needs a CUDA device\n";
  return skipped;
}
