// Runs of calls that defeat a cache of graphs, through a plain `graphed` and eagerly. The bodies
// differ in shapes and operators, so that each has its own kernels to compile.
#pragma once

#include <array>
#include <set>

#include "reprise/reprise.hpp"
#include "request_models.hpp"
#include "suite.hpp"

namespace bench::whole_run {

inline constexpr int turn_calls = 250, short_run = 1'000, long_run = 10'000;

/// `client(handler, n)` makes call number n, and gives the answer to compare. The contenders take
/// turns at the same calls, so that the machine's drift treats both alike.
template <class In, class F, class Client>
void compare(Suite& suite, const std::string& name, int calls, const F& body, Client client) {
  const auto take_turn = [&](const auto& handler, int first, double& total) {
    Tensors answers(turn_calls);
    synchronize();
    total += seconds([&] {
      for (int i = 0; i < turn_calls; ++i) answers[i] = client(handler, first + i);
      synchronize();
    });
    return at::cat(answers);
  };
  double first_use = 0, eager = 0, graphed = 0;
  take_turn(body, 0, first_use);  // libtorch loads its kernels and chooses among them.

  reprise::detail::at_once_for_testing() = false;
  const auto back = c10::make_scope_exit([] { reprise::detail::at_once_for_testing() = true; });
  const auto net = reprise::graphed<In>(body, {.on_fallback = [](const reprise::Error&) {}});
  const auto through_net = [&](const In& in) { return reprise::or_throw(net(in)); };
  for (int done = 0; done < calls;) {
    const at::Tensor expected = take_turn(body, done, eager);
    require_close(name, {take_turn(through_net, done, graphed)}, {expected});
    done += turn_calls;
    if (done != short_run && done != calls) continue;
    const reprise::GraphedStats stats = net.stats();
    suite.row(c10::str(name, ", ", done / 1000, ",000 calls"),
              {static_cast<double>(stats.captures), static_cast<double>(stats.replays), eager,
               graphed, graphed / eager},
              at_most(1.2));
  }
}

inline void ragged(Suite& suite) {
  const auto requests = Recommender::random_requests(long_run);
  compare<Recommender::Request>(suite, "Ragged recommender", long_run, Recommender{},
                                [&](const auto& handler, int n) { return handler(requests[n]); });
}

/// Each turn is one conversation.
inline void growing(Suite& suite) {
  constexpr int64_t layers = 12, heads = 12, prompt = 16;
  struct Step {
    at::Tensor tokens;
    Tensors past;
  };
  const Transformer model{layers, heads};
  const auto body = [&](const Step& in) {
    Tensors past;
    const at::Tensor logits =
        model(in.tokens, [&](int64_t layer, const auto& query, const auto& key, const auto& value) {
          past.push_back(at::cat({in.past[2 * layer], key}, 2));
          past.push_back(at::cat({in.past[2 * layer + 1], value}, 2));
          return at::scaled_dot_product_attention(query, past[2 * layer], past[2 * layer + 1]);
        });
    return std::pair{logits, past};
  };
  const Tensors tokens = Transformer::random_tokens({short_run, 1, 1}).unbind();
  const Tensors prompted =
      at::randn({2 * layers, 1, heads, prompt, Transformer::head_size}, at::kCUDA).unbind();
  Tensors past;
  compare<Step>(suite, "Growing past", short_run, body, [&](const auto& handler, int n) {
    if (n % turn_calls == 0) past = prompted;
    at::Tensor logits;
    std::tie(logits, past) = handler(Step{tokens[n], std::move(past)});
    return logits;
  });
}

/// Inputs for `long_run` calls, of which there are `short_run` different ones.
inline auto random_batches(int64_t width) {
  return [batches = at::randn({short_run, 16, width}, at::kCUDA).unbind()](int n) {
    return batches[n % short_run];
  };
}

inline void keys(Suite& suite) {
  constexpr int64_t width = 384;
  struct In {
    at::Tensor x;
    reprise::Static<double> temperature;
  };
  const ResidualMlp model{6, width, [](const at::Tensor& x) { return at::gelu(x) * 1.5; }};
  const auto body = [&](const In& in) { return (model(in.x) / in.temperature.value()).softmax(1); };
  const auto batch = random_batches(width);
  compare<In>(suite, "A new key every sixth call", long_run, body, [&](const auto& handler, int n) {
    const int key = n / 6;
    return handler(In{batch(n), 1 + key / 500.0});
  });
}

inline void weights(Suite& suite) {
  constexpr int64_t width = 448;
  const ResidualMlp::Activation activation = [](const at::Tensor& x) { return x.relu().square(); };
  const std::array<ResidualMlp, 2> versions{{{6, width, activation}, {6, width, activation}}};
  ResidualMlp model = versions[0];
  int loaded = -1;
  const auto batch = random_batches(width);
  compare<at::Tensor>(
      suite, "New weights every sixth call", long_run,
      [&](const at::Tensor& x) { return model(x); },
      [&](const auto& handler, int n) {
        if (std::exchange(loaded, n / 6) != n / 6) {
          std::ranges::transform(versions[loaded % 2].weights, model.weights.begin(),
                                 [](const at::Tensor& weight) { return weight.clone(); });
        }
        return handler(batch(n));
      });
}

inline void branches(Suite& suite) {
  constexpr int64_t width = 320, count = 64;
  const ResidualMlp::Activation activation = [](const at::Tensor& x) { return x * x.sigmoid(); };
  const ResidualMlp trunk{3, width, activation};
  std::vector<ResidualMlp> experts;
  while (std::ssize(experts) < count) experts.emplace_back(3, width, activation);
  const at::Tensor gate = random_matrix(count, width);
  const auto choose = [&](const at::Tensor& x) { return gate.mv(x[0]).argmax().item<int64_t>(); };
  const auto body = [&](const at::Tensor& x) {
    const at::Tensor hidden = trunk(x);
    return experts[choose(hidden)](hidden);
  };
  const auto batch = random_batches(width);
  std::set<int64_t> chosen;
  for (int n = 0; n < turn_calls; ++n) chosen.insert(choose(trunk(batch(n))));
  TORCH_CHECK(std::ssize(chosen) > count / 2, "the branch hardly varies");
  compare<at::Tensor>(suite, "One of 64 branches", long_run, body,
                      [&](const auto& handler, int n) { return handler(batch(n)); });
}

}  // namespace bench::whole_run
