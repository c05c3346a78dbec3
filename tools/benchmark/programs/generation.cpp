// The generator of examples/generator.hpp against an expert's eager loop: GPT-2 small in float32,
// with random weights and a cache of 8,192 positions.
#include <set>

#include "../../../examples/generator.hpp"
#include "suite.hpp"

namespace {

using at::Tensor;
using gpt2::Ids;

constexpr int64_t top_k = 50;
constexpr float temperature = 0.8F;
const reprise::CaptureOptions fast_and_frozen{.numerics = reprise::Numerics::fast, .freeze = true};

/// A way to decode. Each has a cache of its own.
struct Decoder {
  std::string name;
  Tensor cache;
  std::function<Tensor(const Tensor& token, int64_t length)> next;
};

/// All decoders sample from the `top_k`. With a `top_p` of 0 the same kernels give the likeliest
/// token, which rounding hardly ever changes.
struct TopP {
  void set(float value) {
    number = value;
    tensor.fill_(value);
  }
  [[nodiscard]] gpt2::Sampling sampling() const { return {top_k, number, temperature}; }

  float number = 0;
  Tensor tensor = at::zeros({}, at::kCUDA);
};

enum class Attention : std::uint8_t { fused, products };

/// It knows the length on the host, so it narrows the cache to just that, and needs neither mask
/// nor index. All its tensors are made in InferenceMode, where views are cheapest.
Decoder eager(const gpt2::Weights& weights, const TopP& top_p, Attention attention) {
  const c10::InferenceMode inference;
  const gpt2::Model model{weights, at::kCUDA};
  const Tensor cache = model.new_cache(), heat = at::full({}, temperature, at::kCUDA);
  const auto next = [=, &top_p, layers = cache.unbind()](const Tensor& token, int64_t length) {
    const c10::InferenceMode each_call;
    const auto attend = [&](int64_t layer, const Tensor& qkv) {
      layers[layer].narrow(2, length - 1, 1).copy_(qkv.slice(0, 1));
      const Tensor past = layers[layer].narrow(2, 0, length);
      if (attention == Attention::fused) {
        const Tensor query = qkv.slice(0, 0, 1);
        return at::scaled_dot_product_attention(query, past.slice(0, 0, 1), past.slice(0, 1))[0];
      }
      const double scale = 1 / std::sqrt(model.head_size());
      return at::baddbmm(heat, qkv[0], past[0].mT(), /*beta=*/0, scale).softmax(2).bmm(past[1]);
    };
    const Tensor state = model.states(token, model.places()[length - 1], attend);
    return gpt2::draw(model.logits(state), top_k, top_p.tensor, heat);
  };
  return {"eager", cache, next};
}

using Net = reprise::Graphed<gpt2::Step, Tensor>;

class Contest {
 public:
  explicit Contest(const gpt2::Weights& weights) : model_(weights, at::kCUDA) {
    decoders_.push_back(eager(weights, top_p_, Attention::fused));
    decoders_.push_back(eager(weights, top_p_, Attention::products));
  }

  [[nodiscard]] const gpt2::Model& model() const { return model_; }

  /// `net` is given the first `extent` positions of its cache.
  void add(const std::string& name, Net net, int64_t extent) {
    const Tensor cache = model_.new_cache(), view = cache.narrow(3, 0, extent);
    const Net* own = nets_.emplace_back(std::make_unique<Net>(std::move(net))).get();
    decoders_.push_back({name, cache, [this, own, view](const Tensor& token, int64_t length) {
                           return reprise::or_throw(
                               (*own)({token, length, view, top_p_.sampling()}));
                         }});
  }

  /// Median microseconds for each of `steps` steps after a prompt of that `length`, the host's wait
  /// for the token included: of the faster eager decoder, and then of those that were added.
  std::vector<double> step_times(int64_t length, int64_t steps, int rounds) {
    const Tensor prompt = at::randint(model_.vocabulary(), {length}, at::kLong);
    const gpt2::Request request{{prompt.data_ptr<int64_t>(), prompt.data_ptr<int64_t>() + length},
                                steps + 1};
    warm_up(length + 1);
    const Tensor first = prefill(prompt.to(at::kCUDA));
    compare(request, first);

    top_p_.set(0.9F);
    std::vector<std::vector<double>> samples(decoders_.size());
    for (int round = 0; round < rounds; ++round) {
      for (size_t i = 0; i < decoders_.size(); ++i) {
        samples[i].push_back(bench::seconds([&] { complete(request, first, decoders_[i].next); }));
      }
    }
    for (const auto& net : nets_) TORCH_CHECK(net->stats().eager_calls == 0, "a call ran eagerly");
    std::vector<double> us(samples.size());
    for (size_t i = 0; i < us.size(); ++i) {
      us[i] = 1e6 * bench::median(samples[i]) / static_cast<double>(steps);
    }
    us[1] = std::min(us[0], us[1]);
    return {us.begin() + 1, us.end()};
  }

 private:
  /// A capture is quickest while the cache is zeros.
  void warm_up(int64_t length) {
    for (const Decoder& decoder : decoders_) {
      {
        const c10::InferenceMode inference;
        decoder.cache.zero_();
      }
      decoder.next(at::ones({1}, at::device(at::kCUDA).dtype(at::kLong)), length);
    }
  }

  /// Leaves noise past the prompt, so that a decoder that reads too far, or fails to write, shows.
  Tensor prefill(const Tensor& prompt) {
    const Tensor cache = model_.new_cache().normal_();
    Tensor first = gpt2::prefill(model_, {prompt, prompt.size(0), cache, {}});
    const c10::InferenceMode inference;
    for (const Decoder& decoder : decoders_) decoder.cache.copy_(cache);
    return first;
  }

  /// Each decoder must give the first one's tokens, and its keys and values.
  void compare(const gpt2::Request& request, const Tensor& first) {
    top_p_.set(0);
    const auto written = [&](const Decoder& decoder) {
      return decoder.cache.narrow(3, std::ssize(request.prompt), request.count - 1);
    };
    const Ids expected = complete(request, first, decoders_[0].next);
    TORCH_CHECK(4 * std::set(expected.begin(), expected.end()).size() > expected.size(),
                "the tokens hardly vary");
    for (size_t i = 1; i < decoders_.size(); ++i) {
      const Decoder& decoder = decoders_[i];
      const Ids ids = complete(request, first, decoder.next);
      TORCH_CHECK(ids == expected, decoder.name, " gave ", ids, ", not ", expected);
      bench::require_close(decoder.name, {written(decoder)}, {written(decoders_[0])});
    }
  }

  gpt2::Model model_;
  TopP top_p_;
  std::vector<std::unique_ptr<Net>> nets_;
  std::vector<Decoder> decoders_;
};

/// The first two rows end where a bucket does. The last lies just past one, which is the worst
/// case.
void throughput(bench::Suite& suite, const gpt2::Weights& weights) {
  constexpr int64_t steps = 32;
  Contest contest{weights};
  const gpt2::Model& model = contest.model();
  contest.add("graphed", graphed_decode(model), model.positions());
  contest.add("fast", graphed_decode(model, fast_and_frozen), model.positions());
  for (const int64_t context : Ids{128, 4096, 4096 + steps}) {
    const auto us = contest.step_times(context - steps, steps, 7);
    suite.row(c10::str("Context of ", context - steps + 1, " to ", context),
              {1e6 / us[0], 1e6 / us[1], 1e6 / us[2], us[0] / us[1], us[0] / us[2]});
  }
}

void narrowing(bench::Suite& suite, const gpt2::Weights& weights) {
  Contest contest{weights};
  const gpt2::Model& model = contest.model();
  const auto body = [&](const gpt2::Step& in) { return decode(model, in); };
  contest.add("the whole cache", reprise::graphed<gpt2::Step>(body), model.positions());
  contest.add("narrowed by hand", reprise::graphed<gpt2::Step>(body), 128);
  contest.add("Buckets::by", graphed_decode(model), model.positions());
  const auto us = contest.step_times(100, 1, 200);
  suite.row("GPT-2 small", {us[1], us[0], us[2], us[3], us[3] / us[2]});
}

/// Whole requests, with the host's wait for each token and without it.
void one_launch(bench::Suite& suite, const gpt2::Weights& weights) {
  const gpt2::Model model{weights, at::kCUDA};
  for (const bool fast : {false, true}) {
    gpt2::Generator generate{model, fast ? fast_and_frozen : reprise::CaptureOptions{}};
    // Both ways stay in one bucket.
    const gpt2::Request by_token{Ids(64, 7), 64, -1, {top_k, 0.9F, temperature}};
    gpt2::Request at_once = by_token;
    at_once.one_launch = true;
    const auto seeded = [&](const gpt2::Request& request) {
      at::manual_seed(0);
      return generate(request);
    };
    for (int i = 0; i < 4; ++i)
      TORCH_CHECK(seeded(at_once) == seeded(by_token), "the two ways give other tokens");
    const std::size_t eager_calls = generate.rest_stats().eager_calls;
    const auto us = bench::medians({[&] { generate(by_token); }, [&] { generate(at_once); }},
                                   bench::Timing::latency, 2);
    TORCH_CHECK(generate.rest_stats().eager_calls == eager_calls, "a call ran eagerly");
    suite.row(fast ? "Fast and freeze" : "Defaults", {us[0] / 1000, us[1] / 1000, us[0] / us[1]});
  }
}

}  // namespace

int main(int argc, char** argv) {
  bench::Suite suite{argc, argv};
  const at::NoGradGuard no_grad;
  const gpt2::Weights weights = gpt2::random_weights({.positions = 8192});

  suite.table("Decoding with GPT-2 small, tokens a second",
              {"eager", "graphed", "fast and freeze", "graphed over eager", "fast over eager"});
  suite.run("throughput", [&] { throughput(suite, weights); });

  suite.table("A decode step at position 100 of 8,192, us",
              {"whole cache, masked", "eager", "narrowed by hand", "Buckets::by", "over by hand"});
  suite.run("narrowing", [&] { narrowing(suite, weights); });
  suite.table("64 tokens after a prompt of 64, ms",
              {"a launch for each", "one launch", "speed-up"});
  suite.run("one_launch", [&] { one_launch(suite, weights); });
  return suite.finish();
}
