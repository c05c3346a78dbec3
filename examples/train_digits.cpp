// Trains a digit classifier with the whole step in one graph, then again in a plain eager loop, and
// fails unless both reach the same accuracy. Runs on the CPU where there is no GPU.
//
//     train_digits FOLDER        MNIST's four unpacked files
//     train_digits digits.csv    rows of pixels and a label, like scikit-learn's digits.csv.gz
//     torchrun --no-python --nproc-per-node 2 train_digits ...

#include <torch/torch.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <functional>
#include <iomanip>
#include <iostream>
#include <iterator>
#include <optional>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include "reprise/distributed.hpp"

namespace {

namespace nn = torch::nn;

struct Batch {
  at::Tensor images, labels;

  [[nodiscard]] Batch rows(const at::Tensor& which) const {
    return {images.index_select(0, which), labels.index_select(0, which)};
  }
};

struct Data {
  Batch train, test;
};

Data read_mnist(const std::string& folder, at::Device device) {
  using torch::data::datasets::MNIST;
  const auto read = [&](MNIST::Mode mode) {
    const MNIST part{folder, mode};
    return Batch{part.images().to(device), part.targets().to(device)};
  };
  return {read(MNIST::Mode::kTrain), read(MNIST::Mode::kTest)};
}

/// Every fifth row is held out.
Data read_csv(const std::string& path, at::Device device) {
  std::ifstream file{path};
  TORCH_CHECK(file, "cannot open ", path);
  std::vector<at::Tensor> rows;
  for (std::string line; std::getline(file, line);) {
    std::replace(line.begin(), line.end(), ',', ' ');
    std::istringstream numbers{line};
    const std::vector<float> row{std::istream_iterator<float>{numbers}, {}};
    const auto side = std::lround(std::sqrt(row.size()));
    TORCH_CHECK(side > 1 && side * side + 1 == std::ssize(row) && row.back() >= 0 &&
                    row.back() <= 9 && (rows.empty() || rows[0].numel() == std::ssize(row)),
                path, ": line ", rows.size() + 1, " is not a square image and a digit");
    rows.push_back(at::tensor(row));
  }
  TORCH_CHECK(rows.size() >= 100, path, " has ", rows.size(), " rows; at least 100 are needed");
  const at::Tensor table = at::stack(rows).to(device);
  const at::Tensor pixels = table.slice(1, 0, -1);
  const auto side = std::lround(std::sqrt(pixels.size(1)));
  const Batch all{(pixels / pixels.max()).view({-1, 1, side, side}),
                  table.select(1, -1).to(at::kLong)};
  const at::Tensor held_out = at::arange(table.size(0), device).remainder(5).eq(0);
  return {all.rows(held_out.logical_not().nonzero().view(-1)),
          all.rows(held_out.nonzero().view(-1))};
}

nn::Sequential make_model(const Data& data) {
  torch::manual_seed(0);
  const auto half = (data.train.images.size(2) + 1) / 2;
  nn::Sequential model{nn::Conv2d{nn::Conv2dOptions{1, 16, 3}.padding(1).bias(false)},
                       nn::BatchNorm2d{16},
                       nn::ReLU{},
                       nn::Conv2d{nn::Conv2dOptions{16, 32, 3}.stride(2).padding(1).bias(false)},
                       nn::BatchNorm2d{32},
                       nn::ReLU{},
                       nn::Flatten{},
                       nn::Dropout{0.2},
                       nn::Linear{32 * half * half, 10}};
  model->to(data.train.images.device());
  return model;
}

/// Gives the accuracy on the test set. Each of `ranks` takes its share of every batch.
double train(const char* name, nn::Sequential& model, torch::optim::Optimizer& optimizer,
             const std::function<at::Tensor(const Batch&)>& step, const Data& data, int rank = 0,
             int ranks = 1) {
  const std::int64_t count = data.train.labels.size(0) / ranks * ranks;
  const int epochs = count > 10'000 ? 3 : 12;
  torch::optim::StepLR schedule{optimizer, 1, 0.8};
  auto shuffler = at::make_generator<at::CPUGeneratorImpl>(1);
  const auto start = std::chrono::steady_clock::now();
  double accuracy = 0;
  for (int epoch = 1; epoch <= epochs; ++epoch) {
    model->train();
    const at::Tensor order = at::randperm(count, shuffler).to(data.train.labels.device());
    std::vector<at::Tensor> losses;
    for (const at::Tensor& rows : order.split(std::max(64 / ranks, 2) * ranks)) {
      losses.push_back(step(data.train.rows(rows.chunk(ranks).at(rank))));
    }
    schedule.step();

    model->eval();
    const torch::NoGradGuard no_grad;
    const at::Tensor right = model->forward(data.test.images).argmax(1).eq(data.test.labels);
    accuracy = right.to(at::kFloat).mean().item<double>();
    if (rank != 0) continue;
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    std::cout << '\r' << name << "  epoch " << std::setw(2) << epoch << '/' << epochs << std::fixed
              << std::setprecision(4) << "  loss " << at::stack(losses).mean().item<double>()
              << "  accuracy " << accuracy << std::setprecision(1) << "  " << elapsed.count()
              << " s" << (epoch == epochs ? "\n" : "") << std::flush;
  }
  return accuracy;
}

double train_eagerly(const Data& data) {
  nn::Sequential model = make_model(data);
  torch::optim::AdamW optimizer(model->parameters(), torch::optim::AdamWOptions(3e-3));
  const auto step = [&](const Batch& batch) {
    optimizer.zero_grad();
    const at::Tensor loss = at::cross_entropy_loss(model->forward(batch.images), batch.labels);
    loss.backward();
    nn::utils::clip_grad_norm_(model->parameters(), 1.0);
    optimizer.step();
    return loss.detach();
  };
  return train("eager  ", model, optimizer, step, data);
}

int run(const std::string& path) {
  std::optional<reprise::ProcessGroup> group;
  if (std::getenv("RANK") != nullptr) group = reprise::or_throw(reprise::ProcessGroup::join());
  const at::Device alone = torch::cuda::is_available() ? at::kCUDA : at::kCPU;
  const at::Device device = group ? group->device() : alone;
  const int rank = group ? group->rank() : 0;
  const Data data = (std::filesystem::is_directory(path) ? read_mnist : read_csv)(path, device);
  nn::Sequential model = make_model(data);

  reprise::AdamW optimizer(model->parameters(), torch::optim::AdamWOptions(3e-3));
  reprise::TrainOptions options{.clip_norm = 1.0, .modules = {model}};
  if (group) options.group = *group;
  auto step = reprise::train_step<Batch>(
      [&](const Batch& batch) {
        return at::cross_entropy_loss(model->forward(batch.images), batch.labels);
      },
      optimizer, options);

  const double accuracy = train(
      "reprise", model, optimizer, [&](const Batch& b) { return reprise::or_throw(step(b)); }, data,
      rank, group ? group->size() : 1);
  if (rank != 0) return 0;
  std::cout << step.stats().captures << " graphs, " << step.stats().replays << " replays and "
            << step.stats().eager_calls << " eager steps on " << device << '\n';
  if (accuracy >= std::max(0.9, train_eagerly(data) - 0.02)) return 0;
  std::cerr << "the accuracy is below 0.9, or short of the eager run's\n";
  return 1;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2 || argv[1][0] == '-') {
    std::cerr << "usage: train_digits MNIST_FOLDER | DIGITS_CSV\n";
    return 2;
  }
  try {
    return run(argv[1]);
  } catch (const c10::Error& error) {
    std::cerr << error.what_without_backtrace() << '\n';
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
  }
  return 1;
}
