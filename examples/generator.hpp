// Text generation with two `Graphed`. One reads the prompt, which is padded to a bucket. The other
// gives each further token, and sees only that bucket of the KV cache which the text has reached.
// A third can take its place, and gives all further tokens with one launch.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <limits>
#include <reprise/reprise.hpp>
#include <stdexcept>
#include <vector>

#include "gpt2.hpp"

namespace gpt2 {

using Ids = std::vector<int64_t>;

struct Sampling {
  reprise::Static<int64_t> top_k = 1;  // It decides shapes, so it selects the graph. 1 is greedy.
  reprise::Value<float> top_p = 1, temperature = 1;
};

struct Prompt {
  at::Tensor tokens;               // [n]
  reprise::Value<int64_t> length;  // Without the padding.
  reprise::InPlace cache;
  Sampling sampling;
};

struct Step {
  at::Tensor token;                // [1]
  reprise::Value<int64_t> length;  // Of the text that ends with `token`.
  reprise::InPlace cache;
  Sampling sampling;
};

/// Draws one of the `top_k` likeliest tokens, and of the fewest among them that exceed `top_p`.
inline at::Tensor draw(const at::Tensor& logits, int64_t top_k, const at::Tensor& top_p,
                       const at::Tensor& temperature) {
  const auto [best, tokens] = logits.topk(std::min(top_k, logits.size(0)));
  const auto chances = (best / temperature).softmax(0);
  const auto kept = chances.masked_fill(chances.cumsum(0) - chances > top_p, 0);
  // This is `multinomial`, without the kernels that check its argument.
  return tokens.gather(0, (kept / at::empty_like(kept).exponential_()).argmax(0, true));
}

inline at::Tensor choose(const at::Tensor& logits, const Sampling& how) {
  if (how.top_k.value() == 1) return logits.argmax(0, true);
  return draw(logits, how.top_k.value(), how.top_p.tensor(), how.temperature.tensor());
}

/// Fills the cache, and gives the first new token. Attention is causal, so padding needs no mask.
inline at::Tensor prefill(const Model& model, const Prompt& in) {
  const int64_t n = in.tokens.size(0);
  const auto attend = [&](int64_t layer, const at::Tensor& qkv) {
    in.cache.tensor()[layer].narrow(2, 0, n).copy_(qkv.slice(0, 1));
    const auto part = qkv.chunk(3);
    return at::scaled_dot_product_attention(part[0], part[1], part[2], {}, 0, true).squeeze(0);
  };
  const auto states = model.states(in.tokens, model.places().narrow(0, 0, n), attend);
  const auto last = (in.length.tensor() - 1).view({1});
  return choose(model.logits(states.index_select(0, last)), in.sampling);
}

/// Adds a token to the cache, and gives the next. Any view of the cache serves that holds the text.
inline at::Tensor next_token(const Model& model, const at::Tensor& token, const at::Tensor& length,
                             const at::Tensor& cache, const Sampling& sampling) {
  const auto position = (length - 1).view({1});
  const auto unused = at::arange(cache.size(3), position.options()) > position;
  const auto attend = [&](int64_t layer, const at::Tensor& qkv) {
    const at::Tensor past = cache[layer].index_copy_(2, position, qkv.slice(0, 1));
    const auto scores = qkv[0].bmm(past[0].mT()) / std::sqrt(model.head_size());
    constexpr float never = -std::numeric_limits<float>::infinity();
    return scores.masked_fill(unused, never).softmax(2).bmm(past[1]);
  };
  const auto state = model.states(token, model.places().index_select(0, position), attend);
  return choose(model.logits(state), sampling);
}

inline at::Tensor decode(const Model& model, const Step& in) {
  return next_token(model, in.token, in.length.tensor(), in.cache.tensor(), in.sampling);
}

struct Rest {
  Step first;
  reprise::Value<int64_t> limit;  // Of the text's length. The cache has room for that.
  reprise::Value<int64_t> stop;
};

struct Text {
  at::Tensor token, length;  // As in `Step`.
  at::Tensor tokens;         // Has the new ones at their places.
};

/// Decodes up to the stop token. The device decides when that has come.
inline Text decode_rest(const Model& model, const Rest& in) {
  const Step& first = in.first;
  const at::Tensor& cache = first.cache.tensor();
  const auto unfinished = [&](const Text& text) {
    return (text.length < in.limit.tensor()) & (text.token != in.stop.tensor());
  };
  const auto extend = [&](const Text& text) {
    const auto token = next_token(model, text.token, text.length, cache, first.sampling);
    return Text{token, text.length + 1, text.tokens.index_copy_(0, text.length.view({1}), token)};
  };
  const Text start{first.token, first.length.tensor(), first.token.repeat({cache.size(3)})};
  return reprise::while_loop(unfinished, extend, start, /*max_iterations=*/cache.size(3));
}

struct Request {
  Ids prompt;
  int64_t count = 1;  // The most tokens to add.
  int64_t stop = -1;  // The token that ends the text.
  Sampling sampling{};
  /// No token comes before the last is there, and each step reads the bucket of the longest text.
  bool one_launch = false;
};

/// Gives the token after `token`, which ends a text of that `length`.
using Next = std::function<at::Tensor(const at::Tensor& token, int64_t length)>;

/// The new tokens, from the first one on. The host waits for each, to see whether it is the last.
inline Ids complete(const Request& request, at::Tensor token, const Next& next) {
  Ids ids{token.item<int64_t>()};
  while (std::ssize(ids) < request.count && ids.back() != request.stop) {
    token = next(token, std::ssize(request.prompt) + std::ssize(ids));
    ids.push_back(token.item<int64_t>());
  }
  return ids;
}

/// 32, 64, 128 and so on, up to `largest`.
inline std::vector<int64_t> bucket_sizes(int64_t largest) {
  std::vector<int64_t> sizes;
  for (int64_t size = 32; size < largest; size *= 2) sizes.push_back(size);
  sizes.push_back(largest);
  return sizes;
}

inline auto graphed_prefill(const Model& model, const reprise::CaptureOptions& options = {}) {
  // The padding's keys and values land past the prompt, where `decode` masks and then replaces
  // them.
  const reprise::Buckets padded{.sizes = bucket_sizes(model.positions()),
                                .fields = {"tokens"},
                                .true_size = "length",
                                .unchecked = {"cache"}};
  return reprise::graphed<Prompt>([model](const Prompt& in) { return prefill(model, in); },
                                  {.buckets = padded, .capture = options});
}

inline auto graphed_decode(const Model& model, const reprise::CaptureOptions& options = {}) {
  const reprise::Buckets narrowed{
      .dim = 3, .sizes = bucket_sizes(model.positions()), .fields = {"cache"}, .by = "length"};
  return reprise::graphed<Step>([model](const Step& in) { return decode(model, in); },
                                {.buckets = narrowed, .capture = options});
}

inline auto graphed_rest(const Model& model, const reprise::CaptureOptions& options = {}) {
  return reprise::graphed<Rest>([model](const Rest& in) { return decode_rest(model, in); },
                                {.capture = options});
}

/// The new tokens, from the `first` one on, by one call of `rest`.
inline Ids complete_at_once(const Request& request, const at::Tensor& first,
                            const at::Tensor& cache, const reprise::Graphed<Rest, Text>& rest) {
  const int64_t start = std::ssize(request.prompt), limit = start + request.count;
  const std::vector<int64_t> sizes = bucket_sizes(cache.size(3));
  const auto view = cache.narrow(3, 0, *std::ranges::lower_bound(sizes, limit));
  const Text text =
      reprise::or_throw(rest({{first, start + 1, view, request.sampling}, limit, request.stop}));
  const auto ids = text.tokens.slice(0, start, text.length.item<int64_t>()).cpu();
  return {ids.data_ptr<int64_t>(), ids.data_ptr<int64_t>() + ids.numel()};
}

/// Serves one request at a time. All use one cache, since a graph belongs to the cache's address.
class Generator {
 public:
  explicit Generator(const Model& model, const reprise::CaptureOptions& options = {})
      : model_(model),
        cache_(model.new_cache()),
        prefill_(graphed_prefill(model, options)),
        decode_(graphed_decode(model, options)),
        rest_(graphed_rest(model, options)) {}

  Ids operator()(const Request& request) {
    require_valid(request);
    const auto tokens = at::tensor(request.prompt).to(model_.device());
    const auto first =
        reprise::or_throw(prefill_({tokens, tokens.size(0), cache_, request.sampling}));
    if (request.one_launch) return complete_at_once(request, first, cache_, rest_);
    return complete(request, first, [&](const auto& token, int64_t length) {
      return reprise::or_throw(decode_({token, length, cache_, request.sampling}));
    });
  }

  /// Captures every bucket for this `top_k` now, so that no request has to.
  void prepare(const Sampling& sampling, bool one_launch = false) {
    for (const int64_t size : bucket_sizes(model_.positions())) {
      const auto tokens = (at::arange(size, model_.device()) + 1) % model_.vocabulary();
      reprise::or_throw(prefill_.prepare({Prompt{tokens, size, cache_, sampling}}));
      const at::Tensor token = tokens.slice(0, 0, 1);
      const Rest last{{token, size - 1, cache_.narrow(3, 0, size), sampling}, size, -1};
      reprise::or_throw(one_launch ? rest_.prepare({last})
                                   : decode_.prepare({Step{token, size, cache_, sampling}}));
    }
  }

  [[nodiscard]] reprise::GraphedStats prefill_stats() const { return prefill_.stats(); }
  [[nodiscard]] reprise::GraphedStats decode_stats() const { return decode_.stats(); }
  [[nodiscard]] reprise::GraphedStats rest_stats() const { return rest_.stats(); }

 private:
  /// An index that is out of range would fail on the device, and end the CUDA context.
  void require_valid(const Request& request) const {
    const auto known = [&](int64_t id) { return id >= 0 && id < model_.vocabulary(); };
    if (request.prompt.empty() || !std::ranges::all_of(request.prompt, known)) {
      throw std::invalid_argument{
          c10::str("the prompt must be one or more ids from 0 to ", model_.vocabulary() - 1)};
    }
    if (request.count < 1 || request.count > model_.positions() - std::ssize(request.prompt)) {
      throw std::invalid_argument{c10::str("cannot add ", request.count, " tokens to ",
                                           request.prompt.size(), " in a model of ",
                                           model_.positions(), " positions")};
    }
  }

  Model model_;
  at::Tensor cache_;
  reprise::Graphed<Prompt, at::Tensor> prefill_;
  reprise::Graphed<Step, at::Tensor> decode_;
  reprise::Graphed<Rest, Text> rest_;
};

}  // namespace gpt2
