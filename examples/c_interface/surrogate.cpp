// The only file of this example that sees C++20, libtorch and reprise.
#include "surrogate.h"

#include <torch/torch.h>

#include <fstream>
#include <iterator>
#include <reprise/reprise.hpp>
#include <string>
#include <vector>

namespace {

const reprise::Buckets points_in_a_call{.dim = 0, .sizes = {64, 256, 1024, 4096}};

thread_local std::string last_error;

/// Runs `work`, and tells whether it has succeeded. No exception may reach a caller in C.
template <class F>
bool succeeds(const F& work) noexcept {
  try {
    const torch::NoGradGuard no_grad;  // Grad mode is a setting of each thread.
    work();
    return true;
  } catch (const c10::Error& error) {
    last_error = error.what_without_backtrace();
  } catch (const std::exception& error) {
    last_error = error.what();
  }
  return false;
}

/// The same layers as in train.py, with the weights from its file.
torch::nn::Sequential load_network(const char* path) {
  namespace nn = torch::nn;
  nn::Sequential network{nn::Linear{SURROGATE_INPUTS, 32}, nn::Tanh{}, nn::Linear{32, 32},
                         nn::Tanh{}, nn::Linear{32, SURROGATE_OUTPUTS}};
  std::ifstream file{path, std::ios::binary};
  TORCH_CHECK(file, "could not open ", path);
  const std::vector<char> bytes{std::istreambuf_iterator<char>{file}, {}};
  const auto weights = torch::pickle_load(bytes).toGenericDict();
  for (const auto& each : network->named_parameters()) {
    each.value().copy_(weights.at(each.key()).toTensor());
  }
  return network;
}

}  // namespace

struct surrogate {
  explicit surrogate(const char* path) : network{load_network(path)} {
    network->to(device);
    std::vector<at::Tensor> examples;
    for (const int64_t points : points_in_a_call.sizes) {
      examples.push_back(torch::rand({points, SURROGATE_INPUTS}, device));
    }
    reprise::or_throw(predict.prepare(examples));
  }

  at::Device device = torch::cuda::is_available() ? at::kCUDA : at::kCPU;
  torch::nn::Sequential network;
  reprise::Graphed<at::Tensor, at::Tensor> predict = reprise::graphed<at::Tensor>(
      [this](const at::Tensor& x) { return network->forward(x); }, {.buckets = points_in_a_call});
};

surrogate* surrogate_open(const char* path) {
  surrogate* model = nullptr;
  succeeds([&] {
    TORCH_CHECK(path != nullptr, "the path is NULL");
    model = new surrogate{path};
  });
  return model;
}

int surrogate_run(surrogate* model, const float* x, float* y, int64_t points) {
  const bool has_run = succeeds([&] {
    TORCH_CHECK(model != nullptr && x != nullptr && y != nullptr, "an argument is NULL");
    TORCH_CHECK(points >= 0, "the number of points is negative");
    const at::Tensor in = torch::from_blob(const_cast<float*>(x), {points, SURROGATE_INPUTS});
    const at::Tensor out = reprise::or_throw(model->predict(in.to(model->device)));
    torch::from_blob(y, {points, SURROGATE_OUTPUTS}).copy_(out);  // This waits for the GPU.
  });
  return has_run ? 0 : 1;
}

int64_t surrogate_replays(const surrogate* model) {
  return model == nullptr ? 0 : static_cast<int64_t>(model->predict.stats().replays);
}

const char* surrogate_error() { return last_error.c_str(); }

void surrogate_close(surrogate* model) { delete model; }
