// Whole training loops. Each is a template, and runs with plain libtorch and with reprise.

#include <c10/util/ScopeExit.h>

#include <concepts>
#include <numbers>

#include "train/support.hpp"

#include "support/test.hpp"

namespace loops_test {

using namespace train_support;
using at::Tensor;
using Tensors = std::vector<Tensor>;
namespace nn = torch::nn;
namespace optim = torch::optim;

constexpr int steps = 200;
constexpr double tolerance = 2e-4;
// A large epsilon keeps Adam from amplifying the rounding of gradients near zero.
constexpr double epsilon = 1e-3;

/// What a loop has logged, and its live weights beside those that it started with.
struct History {
  explicit History(std::initializer_list<Tensors> models) {
    for (const Tensors& model : models) weights.insert(weights.end(), model.begin(), model.end());
    for (const Tensor& weight : weights) start.push_back(weight.detach().clone());
  }

  void log(const Tensor& value) { logged.push_back(value.detach()); }

  Tensors weights, start, logged;
};

void check_twins(const History& plain, const History& ours) {
  REQUIRE_EQ(ours.logged.size(), plain.logged.size());
  CHECK_LT(distance(ours.logged, plain.logged), tolerance);
  CHECK_LT(distance(ours.weights, plain.weights), tolerance);
  for (std::size_t i = 0; i < ours.weights.size(); ++i) {
    INFO("weight ", i);
    CHECK_GT(distance(Tensors{ours.weights[i]}, Tensors{ours.start[i]}), 50 * tolerance);
  }
}

/// At most one capture for each kind of call, and over 90% replays. A plain twin has no counts.
void check_counts(const auto& step, [[maybe_unused]] at::Device device,
                  [[maybe_unused]] std::size_t kinds) {
  if constexpr (requires { step.stats(); }) {
    const reprise::GraphedStats stats = step.stats();
    INFO("eager: ", stats.eager.early, " early, ", stats.eager.cost, " for cost, ",
         stats.eager.fallback, " fallbacks, ", stats.eager.arguments, " for arguments");
    CHECK_LE(stats.captures, device.is_cuda() ? kinds : 0);
    if (device.is_cuda()) CHECK_GT(stats.replays, 9 * stats.eager_calls);
  }
}

nn::Sequential mlp(std::int64_t in, std::int64_t out, at::Device device, bool last_bias = true) {
  nn::Sequential model{nn::Linear{in, 16}, nn::SiLU{},
                       nn::Linear{nn::LinearOptions{16, out}.bias(last_bias)}};
  model->to(device);
  return model;
}

Tensor on_pair(nn::Sequential& model, const Tensor& a, const Tensor& b) {
  return model->forward(at::cat({a, b}, 1));
}

/// Noisy points on an arc, each labelled with its angle.
struct Arc : torch::data::Dataset<Arc> {
  torch::data::Example<> get(std::size_t index) override {
    const auto row = static_cast<std::int64_t>(index);
    return {points[row], angles[row]};
  }
  [[nodiscard]] std::optional<std::size_t> size() const override { return angles.size(0); }

  Tensor angles = at::randn({9 * 16 + 5, 1});
  Tensor points = at::cat({angles.cos(), angles.sin()}, 1) + 0.3 * at::randn({angles.size(0), 2});
};

template <class With>
History train_gan(at::Device device) {
  using Real = torch::data::Example<>;
  torch::manual_seed(1);
  const auto loader = torch::data::make_data_loader<torch::data::samplers::SequentialSampler>(
      Arc{}.map(torch::data::transforms::Stack<>{}), 16);
  nn::Sequential generator = mlp(5, 2, device), discriminator = mlp(3, 1, device);
  History history{generator->parameters(), discriminator->parameters()};
  const auto options = optim::AdamOptions(3e-3).betas({0.5, 0.99}).eps(epsilon);
  typename With::Adam generator_optimizer{generator->parameters(), options};
  typename With::Adam discriminator_optimizer{discriminator->parameters(), options};

  const auto generate = [&](const Tensor& labels) {
    return on_pair(generator, at::randn({labels.size(0), 4}, device), labels);
  };
  const auto judge = [&](const Tensor& points, const Tensor& labels, double verdict) {
    const Tensor logits = on_pair(discriminator, points, labels);
    return at::binary_cross_entropy_with_logits(logits, at::full_like(logits, verdict));
  };
  auto discriminator_step = With::template graphed<Real>([&](const Real& real) {
    const Tensor points = real.data.to(device), labels = real.target.to(device);
    discriminator_optimizer.zero_grad();
    const Tensor on_real = judge(points, labels, 1);
    on_real.backward();
    const Tensor on_fake = judge(generate(labels).detach(), labels, 0);
    on_fake.backward();
    discriminator_optimizer.step();
    return (on_real + on_fake).detach();
  });
  auto generator_step = With::template graphed<Real>([&](const Real& real) {
    const Tensor labels = real.target.to(device);
    generator_optimizer.zero_grad();
    const Tensor loss = judge(generate(labels), labels, 1);
    loss.backward();
    generator_optimizer.step();
    return loss.detach();
  });

  for (int epoch = 0; epoch < steps / 10; ++epoch) {
    for (const Real& real : *loader) {
      history.log(With::call(discriminator_step, real));
      history.log(With::call(generator_step, real));
    }
    // Both steps have added to this gradient.
    history.log(discriminator->parameters().front().grad().clone());
    discriminator_optimizer.zero_grad();
    generator_optimizer.zero_grad();
    const torch::NoGradGuard no_grad;
    history.log(generate(at::linspace(-1, 1, 8, device).unsqueeze(1)));
  }
  // There are two batch sizes, and the first step of an epoch finds no gradients.
  check_counts(discriminator_step, device, 3);
  check_counts(generator_step, device, 3);
  return history;
}

ON_BOTH_DEVICES(gan, "a GAN that is fed by a data loader tracks its eager twin") {
  check_twins(train_gan<Plain>(device), train_gan<Reprise>(device));
}

struct Transitions {
  Tensor state, action, reward, next_state, not_done;
  reprise::Static<bool> updates_actor;
};

/// An actor and two critics.
struct Agent {
  explicit Agent(at::Device device)
      : actor(mlp(4, 2, device)), first(mlp(6, 1, device)), second(mlp(6, 1, device)) {}

  Tensor act(const Tensor& state) { return actor->forward(state).tanh(); }
  [[nodiscard]] Tensors critics() const { return nn::ModuleList{first, second}->parameters(); }
  [[nodiscard]] Tensors all() const { return nn::ModuleList{actor, first, second}->parameters(); }

  void follow(const Agent& online, double share) const {
    const torch::NoGradGuard no_grad;
    const Tensors to = all(), from = online.all();
    for (std::size_t i = 0; i < to.size(); ++i) to[i].mul_(1 - share).add_(from[i], share);
  }

  nn::Sequential actor, first, second;
};

template <class With>
History train_td3(at::Device device) {
  torch::manual_seed(2);
  Agent online{device}, target{device};
  target.follow(online, 1);
  History history{online.all(), target.all()};
  const auto options = optim::AdamOptions(3e-3).eps(epsilon);
  typename With::Adam actor_optimizer{online.actor->parameters(), options};
  typename With::Adam critic_optimizer{online.critics(), options};

  const auto wanted_value = [&](const Transitions& in) {
    const torch::NoGradGuard no_grad;
    const Tensor noise = (0.2 * at::randn_like(in.action)).clamp(-0.5, 0.5);
    const Tensor action = (target.act(in.next_state) + noise).clamp(-1, 1);
    const Tensor value = at::minimum(on_pair(target.first, in.next_state, action),
                                     on_pair(target.second, in.next_state, action));
    return in.reward + 0.9 * in.not_done * value;
  };
  const auto update = [&](const Transitions& in) {
    const Tensor wanted = wanted_value(in);
    const Tensor critic_loss = at::mse_loss(on_pair(online.first, in.state, in.action), wanted) +
                               at::mse_loss(on_pair(online.second, in.state, in.action), wanted);
    critic_optimizer.zero_grad();
    critic_loss.backward();
    critic_optimizer.step();
    if (!in.updates_actor.value()) return Tensors{critic_loss.detach()};

    const Tensor actor_loss = -on_pair(online.first, in.state, online.act(in.state)).mean();
    actor_optimizer.zero_grad();
    actor_loss.backward();
    actor_optimizer.step();
    target.follow(online, 0.05);
    return Tensors{critic_loss.detach(), actor_loss.detach()};
  };
  auto step = With::template graphed<Transitions>(update);

  for (int i = 0; i < steps; ++i) {
    const Tensor state = at::randn({32, 4}, device), action = 2 * at::rand({32, 2}, device) - 1;
    const Tensor next = 0.5 * state + 0.5 * action.repeat({1, 2});
    const Transitions in{.state = state,
                         .action = action,
                         .reward = 1 - next.square().mean(1, true),
                         .next_state = next,
                         .not_done = at::rand({32, 1}, device).gt(0.1).to(at::kFloat),
                         .updates_actor = i % 2 == 1};
    for (const Tensor& loss : i % 25 == 12 ? update(in) : With::call(step, in)) history.log(loss);
  }
  check_counts(step, device, 2);
  return history;
}

ON_BOTH_DEVICES(td3, "TD3 with delayed updates and some eager steps tracks its eager twin") {
  check_twins(train_td3<Plain>(device), train_td3<Reprise>(device));
}

struct Text {
  Tensor tokens, next, hidden, cell;
};

struct Prediction {
  Tensor loss, hidden, cell;
};

struct LanguageModel : nn::Module {
  static constexpr std::int64_t words = 12, width = 16, layers = 2;

  Prediction forward(const Text& text) {
    const auto [out, state] =
        lstm(dropout(embedding(text.tokens)), std::tuple{text.hidden, text.cell});
    const Tensor logits = at::linear(out, embedding->weight, bias);
    return {nn::functional::cross_entropy(logits.flatten(0, 1), text.next.flatten()),
            std::get<0>(state), std::get<1>(state)};
  }

  nn::Embedding embedding = register_module("embedding", nn::Embedding{words, width});
  nn::Dropout dropout = register_module("dropout", nn::Dropout{0.1});
  nn::LSTM lstm =
      register_module("lstm", nn::LSTM{nn::LSTMOptions{width, width}.num_layers(layers)});
  Tensor bias = register_parameter("bias", at::zeros({words}));
};

template <class With>
History train_language_model(at::Device device) {
  constexpr std::int64_t window = 8, length = 9 * window + 5, streams = 8;
  torch::manual_seed(3);
  const Tensor strides = at::randint(1, 3, {length + 1, streams}, at::kLong);
  const Tensor corpus = strides.cumsum(0).remainder(LanguageModel::words).to(device);
  const auto model = std::make_shared<LanguageModel>();
  model->to(device);
  History history{model->parameters()};
  typename With::SGD optimizer{model->parameters(), optim::SGDOptions(0.5)};
  optim::StepLR schedule{optimizer, 1, 0.95};
  auto step =
      With::template train_step<Text>([&](const Text& text) { return model->forward(text); },
                                      optimizer, {.clip_norm = 0.4, .modules = {model}});

  for (int epoch = 0; epoch < steps / 10; ++epoch) {
    Tensor hidden = at::zeros({LanguageModel::layers, streams, LanguageModel::width}, device);
    Tensor cell = at::zeros_like(hidden);
    for (std::int64_t begin = 0; begin < length; begin += window) {
      const std::int64_t size = std::min(window, length - begin);
      const Prediction out = With::call(
          step,
          Text{corpus.narrow(0, begin, size), corpus.narrow(0, begin + 1, size), hidden, cell});
      hidden = out.hidden.detach();
      cell = out.cell.detach();
      history.log(out.loss);
    }
    schedule.step();
  }
  check_counts(step, device, 2);
  return history;
}

ON_BOTH_DEVICES(lstm, "an LSTM language model that carries its state tracks its eager twin") {
  // TF32 would turn a difference in a weight's last bit into one in its eleventh.
  const auto restore_tf32 = c10::make_scope_exit([before = at::globalContext().allowTF32CuDNN()] {
    at::globalContext().setAllowTF32CuDNN(before);
  });
  at::globalContext().setAllowTF32CuDNN(false);
  check_twins(train_language_model<Plain>(device), train_language_model<Reprise>(device));
}

struct Molecule {
  Tensor species, positions, forces, senders, receivers;
  Tensor mask{};
};

/// Twelve charged atoms, of which the closest pairs act on each other.
Molecule random_molecule(std::int64_t edges, at::Device device) {
  constexpr std::int64_t atoms = 12;
  const Tensor species = at::randint(2, {atoms}, at::kLong), positions = at::randn({atoms, 3});
  const Tensor gaps = at::cdist(positions, positions).fill_diagonal_(1e3);
  const Tensor pairs = gaps.flatten().argsort().narrow(0, 0, edges);
  const Tensor senders = pairs.floor_divide(atoms), receivers = pairs.remainder(atoms);
  const Tensor offsets = positions.index({receivers}) - positions.index({senders});
  const Tensor charges = (1 + species.index({senders})).unsqueeze(1);
  const Tensor pushes = charges * offsets * (-offsets.square().sum(1, true)).exp();
  const Tensor forces =
      at::zeros_like(positions).index_add(0, receivers, pushes).index_add(0, senders, -pushes);
  return {species.to(device), positions.to(device), forces.to(device), senders.to(device),
          receivers.to(device)};
}

template <class With>
History train_forces(at::Device device) {
  torch::manual_seed(4);
  nn::Embedding embedding{2, 8};
  embedding->to(device);
  // A constant in the energy has no force, and so would never be trained.
  nn::Sequential filter = mlp(6, 8, device), readout = mlp(8, 1, device, /*last_bias=*/false);
  const Tensor centres = at::linspace(0, 2.5, 6, device);
  History history{embedding->parameters(), filter->parameters(), readout->parameters()};
  typename With::Adam optimizer{history.weights, optim::AdamOptions(3e-3).eps(epsilon)};

  const auto loss = [&](const Molecule& in) {
    const Tensor positions = in.positions.detach().requires_grad_(), mask = in.mask.unsqueeze(1);
    const Tensor offsets =
        positions.index_select(0, in.receivers) - positions.index_select(0, in.senders);
    // A padded edge joins atom 0 to itself, and the root has no derivative at 0.
    const Tensor lengths = at::where(mask, offsets.square().sum(1, true), 1.0).sqrt();
    const Tensor features = embedding(in.species);
    const Tensor messages = filter->forward((-(lengths - centres).square()).exp()) *
                            features.index_select(0, in.senders) * mask;
    const Tensor energy = readout->forward(features.index_add(0, in.receivers, messages)).sum();
    const Tensor slope = torch::autograd::grad({energy}, {positions}, {}, /*retain_graph=*/true,
                                               /*create_graph=*/true)[0];
    return at::mse_loss(-slope, in.forces);
  };
  const reprise::Buckets edges{
      .sizes = {64, 128}, .fields = {"senders", "receivers"}, .mask = "mask"};
  auto step = With::template train_step<Molecule>(loss, optimizer, {.graphed = {.buckets = edges}});

  for (int i = 0; i < steps; ++i) {
    Molecule molecule = random_molecule(40 + (37 * i) % 89, device);
    if (std::same_as<With, Plain>) molecule.mask = at::ones_like(molecule.senders, at::kBool);
    history.log(With::call(step, molecule));
  }
  check_counts(step, device, 2);
  return history;
}

ON_BOTH_DEVICES(forces, "force matching over padded edges tracks its unpadded eager twin") {
  check_twins(train_forces<Plain>(device), train_forces<Reprise>(device));
}

/// Rises from 0 to 1 over 30% of the steps and falls again, along half cosines.
double one_cycle(int step) {
  constexpr double peak = 0.3 * steps;
  const double height = step < peak ? step / peak : (steps - step) / (steps - peak);
  return (1 - std::cos(std::numbers::pi * height)) / 2;
}

void schedule(optim::SGDOptions& options, double height) {
  options.lr(std::lerp(0.002, 0.05, height)).momentum(std::lerp(0.95, 0.85, height));
}

void schedule(optim::AdamWOptions& options, double height) {
  options.lr(std::lerp(4e-4, 0.01, height))
      .betas({std::lerp(0.95, 0.85, height), 0.99})
      .weight_decay(std::lerp(0.01, 0.2, height));
}

template <class With, class Optimizer, class Options>
History train_one_cycle(at::Device device, const Options& options) {
  const nn::Sequential model = make_model(device, false);
  History history{model->parameters()};
  Optimizer optimizer{model->parameters(), options};
  auto step = With::template train_step<Batch>(loss_of(model), optimizer);
  for (int i = 0; i < steps; ++i) {
    schedule(static_cast<Options&>(optimizer.param_groups()[0].options()), one_cycle(i));
    history.log(With::call(step, batch_number(i, device)));
  }
  check_counts(step, device, 1);
  return history;
}

ON_BOTH_DEVICES(cycled_sgd, "SGD with one cycle of rate and momentum tracks its eager twin") {
  const optim::SGDOptions options{0.002};
  check_twins(train_one_cycle<Plain, optim::SGD>(device, options),
              train_one_cycle<Reprise, reprise::SGD>(device, options));
}

ON_BOTH_DEVICES(cycled_adamw,
                "AdamW with one cycle of rate and beta1 and weight decay tracks its eager twin") {
  const auto options = optim::AdamWOptions().eps(epsilon);
  check_twins(train_one_cycle<Plain, optim::AdamW>(device, options),
              train_one_cycle<Reprise, reprise::AdamW>(device, options));
}

}  // namespace loops_test
