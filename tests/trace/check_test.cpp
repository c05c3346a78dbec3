// `check` lists every obstacle and changes nothing. Most of this needs no GPU.

#include <ATen/CPUGeneratorImpl.h>
#include <torch/torch.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <random>
#include <stdexcept>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "reprise/reprise.hpp"
#include "reprise/torch/interceptor.hpp"
#include "support/bodies.hpp"
#include "support/random_program.hpp"
#include "support/test.hpp"

namespace check_test {

using at::Tensor;
using reprise::Errc;
using reprise::Error;
using test::RandomProgram;
using test::same;

using Body = std::function<Tensor(const Tensor&)>;

Tensor ramp() { return at::arange(8, at::kFloat); }
std::vector<Error> obstacles(const Body& body) { return reprise::check(body, ramp()); }
std::string listed(const std::vector<Error>& errors) { return c10::Join("\n", errors); }

bool has(const std::vector<Error>& errors, Errc code, std::string_view part) {
  return std::ranges::any_of(
      errors, [&](const Error& error) { return test::unlike_error(error, code, {part}).empty(); });
}

Error only(const std::vector<Error>& errors) {
  CHECK_MESSAGE(errors.size() == 1, listed(errors));
  return errors.empty() ? Error{Errc::cuda_error, "no obstacle"} : errors.front();
}

TEST_CASE("check finds nothing in a model that can be captured") {
  namespace nn = torch::nn;
  nn::Sequential vision{nn::Conv2d{3, 4, 3}, nn::BatchNorm2d{4}, nn::ReLU{},       nn::MaxPool2d{2},
                        nn::Dropout{},       nn::Flatten{},      nn::Linear{36, 5}};
  nn::TransformerEncoderLayer text{nn::TransformerEncoderLayerOptions{16, 2}.dim_feedforward(32)};
  CHECK_EQ(listed(reprise::check([&](const Tensor& x) { return vision->forward(x); },
                                 at::randn({2, 3, 8, 8}))),
           "");
  CHECK_EQ(listed(reprise::check([&](const Tensor& x) { return text(x); }, at::randn({5, 2, 16}))),
           "");
}

TEST_CASE("check names each operator that would sync on a GPU") {
  const std::vector<std::pair<std::string, Body>> bodies{
      {"item", [](const Tensor& x) { return x * x.sum().item<float>(); }},
      {"item", [](const Tensor& x) { return x * x.sum().to(at::kDouble).item<double>(); }},
      {"item", [](const Tensor& x) { return x * x[1].item<float>(); }},
      {"is_nonzero", [](const Tensor& x) { return x.sum().is_nonzero() ? x.sin() : x.cos(); }},
      {"equal", [](const Tensor& x) { return x.equal(x * 2) ? x.sin() : x.cos(); }},
      {"allclose", [](const Tensor& x) { return x.allclose(x * 2) ? x.sin() : x.cos(); }},
      {"index", [](const Tensor& x) { return x.index({x > 0}); }},
      {"index_put",
       [](const Tensor& x) { return x.clone().index_put_({x > 5}, x.slice(0, 0, 2)); }},
      {"nonzero", [](const Tensor& x) { return x.nonzero(); }},
      {"where", [](const Tensor& x) { return at::where(x > 0)[0]; }},
      {"masked_select", [](const Tensor& x) { return x.masked_select(x > 0); }},
      {"unique", [](const Tensor& x) { return std::get<0>(at::_unique2(x)); }},
      {"bincount", [](const Tensor& x) { return x.to(at::kLong).bincount(); }},
      {"one_hot", [](const Tensor& x) { return at::one_hot(x.to(at::kLong)); }},
      {"repeat_interleave", [](const Tensor& x) { return x.repeat_interleave(x.to(at::kLong)); }},
      {"eigh", [](const Tensor& x) { return std::get<0>(at::linalg_eigh(x.diag())); }},
      {"inv", [](const Tensor& x) { return at::linalg_inv((x + 1).diag()); }},
  };
  for (const auto& entry : bodies) {
    INFO(entry.first);
    CHECK_ERROR(only(obstacles(entry.second)), host_sync, entry.first);
  }
}

TEST_CASE(
    "check lists each wait unless breaks are allowed, and names a substitute for each operator") {
  const auto body = [](const Tensor& x) {
    return at::linalg_solve((x + 1).diag(), x).masked_select(x > 2).nonzero() *
           x.sum().item<float>();
  };
  const std::vector<Error> all = obstacles(body);
  INFO(listed(all));
  CHECK_EQ(all.size(), 4);
  for (const char* substitute :
       {"linalg_solve_ex", "keep the shape with at::where", "use nonzero_static"})
    CHECK(has(all, Errc::host_sync, substitute));
  const auto is_break = [](const Error& error) {
    return error.message().find("Breaks::allow") != std::string::npos;
  };
  CHECK_EQ(std::ranges::count_if(all, is_break), 4);
  CHECK_EQ(listed(reprise::check(body, ramp(), {.breaks = reprise::Breaks::allow})), "");
}

TEST_CASE("check passes operators that sync only in their CPU kernels or not at all") {
  const std::vector<Body> bodies{
      [](const Tensor& x) { return at::one_hot(x.to(at::kLong), 8); },
      [](const Tensor& x) { return x.index({x.to(at::kLong)}); },
      [](const Tensor& x) { return x.clone().index_put_({x > 5}, 0); },
      [](const Tensor& x) { return x.masked_fill(x > 3, 0).repeat_interleave(2); },
      [](const Tensor& x) { return x.repeat_interleave(x.to(at::kLong), 0, /*output_size=*/28); },
      [](const Tensor& x) { return at::where(x > 3, x, 0.5); },
      [](const Tensor& x) { return x * at::scalar_tensor(2) + at::rand_like(x); },
      [](const Tensor& x) { return at::cross_entropy_loss(x.diag(), x.to(at::kLong)); },
  };
  for (const Body& body : bodies) CHECK_EQ(listed(obstacles(body)), "");
}

TEST_CASE("check sees into backward") {
  const Tensor weight = ramp().requires_grad_();
  const auto body = [&](const Tensor& x) {
    const Tensor y = x * weight;
    y.register_hook([](const Tensor& gradient) { return gradient / gradient.max().item<float>(); });
    return torch::autograd::grad({y.sum()}, {weight})[0];
  };
  CHECK_ERROR(only(obstacles(body)), host_sync, "item");
}

TEST_CASE("check finds host numbers and branches and addresses that differ between runs") {
  int calls = 0;
  CHECK_ERROR(only(obstacles([&](const Tensor& x) { return x * ++calls; })), host_value_changes,
              "mul", "other", "Value");
  CHECK_ERROR(only(obstacles([&](const Tensor& x) { return x.roll(++calls); })), host_value_changes,
              "roll", "shifts");
  CHECK_ERROR(only(obstacles([&](const Tensor& x) { return ++calls % 2 ? x.sin() : x.cos(); })),
              host_value_changes, "sin", "cos");
  const std::vector<Tensor> rows = at::randn({64, 8}).unbind();
  CHECK_ERROR(only(obstacles([&](const Tensor& x) { return x + rows[++calls % 64]; })),
              host_value_changes, "add");
  Tensor hidden = at::zeros({8});
  CHECK(has(obstacles([&](const Tensor& x) { return hidden = (hidden + x).tanh(); }),
            Errc::host_value_changes, "add"));
}

TEST_CASE("check lists all obstacles at once and each only once") {
  int calls = 0;
  const std::vector<Error> errors = obstacles([&](const Tensor& x) {
    const Tensor scaled = x * ++calls;
    return scaled.masked_select(x > 2).sum() + x.nonzero().sum() + x.sum().item<float>();
  });
  INFO(listed(errors));
  CHECK_EQ(errors.size(), 4);
  CHECK(has(errors, Errc::host_value_changes, "mul"));
  CHECK(has(errors, Errc::host_sync, "masked_select"));
  CHECK(has(errors, Errc::host_sync, "nonzero"));
  CHECK(has(errors, Errc::host_sync, "item"));
}

TEST_CASE("check tells stock Adam from SGD and steps neither") {
  torch::nn::Linear layer{8, 2};
  const auto check_step = [&](torch::optim::Optimizer&& optimizer, bool stepped) {
    const auto step = [&](const Tensor& x) {
      optimizer.zero_grad();
      layer(x).square().sum().backward();
      optimizer.step();
    };
    if (stepped) step(ramp());
    const Tensor before = layer->weight.detach().clone();
    std::vector<Error> errors = reprise::check(step, ramp());
    CHECK(same(layer->weight, before));
    return errors;
  };
  const auto momentum = torch::optim::SGDOptions{1e-3}.momentum(0.9);
  CHECK_EQ(listed(check_step(torch::optim::SGD{layer->parameters(), momentum}, true)), "");
  CHECK(has(check_step(torch::optim::SGD{layer->parameters(), momentum}, false),
            Errc::invalid_state, "aten::"));
  CHECK(has(check_step(torch::optim::Adam{layer->parameters()}, true), Errc::host_value_changes,
            "aten::"));
}

TEST_CASE("check accepts a table that the first run builds") {
  Tensor table;
  const auto body = [&](const Tensor& x) {
    if (!table.defined()) table = ramp().mul_(x.max().item<float>());
    return x + table;
  };
  CHECK_EQ(listed(obstacles(body)), "");
  CHECK(same(table, ramp() * 7));
}

TEST_CASE("check leaves inputs and state and generators as they were") {
  struct In {
    Tensor x;
    reprise::Value<float> scale;
    reprise::InPlace cache;
  };
  torch::nn::BatchNorm1d norm{4};
  at::Generator generator = at::detail::createCPUGenerator(5);
  const Tensor generator_state = generator.get_state();
  const In in{at::ones({3, 4}), reprise::Value<float>{2}, reprise::InPlace{at::zeros({3, 4})}};
  const auto body = [&](const In& given) {
    given.cache.tensor().add_(given.x.mul_(given.scale.tensor()));
    return at::dropout(norm(given.x), 0.5, true) + at::rand({4}, generator);
  };
  const Tensor first_draw = test::draws(1, 1, [] { return at::rand({4}); })[0];
  at::manual_seed(1);
  CHECK_EQ(listed(reprise::check(body, in)), "");
  CHECK(same(at::rand({4}), first_draw));
  CHECK(same(generator.get_state(), generator_state));
  CHECK(same(in.x, at::ones({3, 4})));
  CHECK(same(in.cache.tensor(), at::zeros({3, 4})));
  CHECK(same(norm->running_mean, at::zeros({4})));
  CHECK(same(norm->running_var, at::ones({4})));
  CHECK_EQ(norm->num_batches_tracked.item<int>(), 0);
}

TEST_CASE("check reports a body that throws and undoes what it did") {
  const Tensor calls = at::zeros({2});
  const auto body = [&](const Tensor&) -> Tensor {
    calls.add_(1);
    throw std::runtime_error{"no such layer"};
  };
  CHECK_ERROR(only(obstacles(body)), body_threw, "no such layer");
  CHECK(same(calls, at::zeros({2})));
  CHECK_FALSE(reprise::detail::recording());
  CHECK_ERROR(only(reprise::check(test::affine, Tensor{})), invalid_argument);
}

TEST_CASE("check works in inference mode and without grad") {
  const Tensor calls = at::zeros({2});
  const auto body = [&](const Tensor& x) { return calls.add_(1), x.nonzero(); };
  for (const bool inference : {true, false}) {
    const c10::InferenceMode mode{inference};
    const torch::NoGradGuard no_grad;
    CHECK_ERROR(only(obstacles(body)), host_sync, "nonzero");
    CHECK(same(calls, at::zeros({2})));
  }
}

TEST_CASE("check finds exactly the obstacles planted in random programs and changes nothing") {
  struct Plant {
    Errc code;
    std::string_view name;
    RandomProgram::Statement statement;
  };
  using T = const Tensor&;
  int calls = 0;
  const std::array plants{
      Plant{Errc::host_sync, "item", [](T to, T, std::int64_t) { (void)to.max().item<float>(); }},
      Plant{Errc::host_sync, "nonzero", [](T, T from, std::int64_t) { (void)from.nonzero(); }},
      Plant{Errc::host_value_changes, "div", [&](T to, T, std::int64_t) { to.div_(++calls); }},
  };
  auto statements = RandomProgram::plain_statements();
  statements.push_back(RandomProgram::product());
  for (unsigned seed = 0; seed < 100; ++seed) {
    RandomProgram program{seed, 4 * plants.size(), statements};
    std::mt19937 random{seed};
    std::vector<Plant> planted;
    for (std::size_t i = 0; i < plants.size(); ++i) {
      if (random() % 2 == 0) continue;
      program.plant((4 * i) + (random() % 4), planted.emplace_back(plants.at(i)).statement);
    }
    const Tensor state = at::randn({RandomProgram::side, RandomProgram::side});
    const Tensor before = state.clone();
    const std::vector<Error> errors =
        reprise::check([&](const Tensor& x) { return program(x, state); }, before.cos());
    INFO("seed ", seed, ": ", listed(errors));
    REQUIRE_EQ(errors.size(), planted.size());
    for (const Plant& plant : planted) REQUIRE(has(errors, plant.code, plant.name));
    REQUIRE(same(state, before));
  }
}

GPU_TEST("check on a GPU also finds host tensors and changes nothing") {
  const Tensor total = at::zeros({8}, test::gpu());
  const Tensor on_host = ramp();
  int calls = 0;
  const auto body = [&](const Tensor& x) {
    total.add_(at::rand_like(x));
    on_host.add_(1);
    return x.index({x > 2}) * ++calls;
  };
  const auto draw = [] { return at::rand({4}, test::gpu()); };
  const Tensor first_draw = test::draws(1, 1, draw)[0];
  at::manual_seed(1);
  const std::vector<Error> errors = reprise::check(body, ramp().cuda());
  INFO(listed(errors));
  CHECK_EQ(errors.size(), 3);
  CHECK(has(errors, Errc::host_tensor, "aten::"));
  CHECK(has(errors, Errc::host_sync, "index"));
  CHECK(has(errors, Errc::host_value_changes, "mul"));
  CHECK(same(total, at::zeros({8}, test::gpu())));
  CHECK(same(draw(), first_draw));
}

}  // namespace check_test
