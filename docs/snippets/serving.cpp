// For serving.md. It is also a program, which fails unless each part gives eager mode's results.
#include <torch/torch.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <future>
#include <iostream>
#include <memory>
#include <mutex>
#include <reprise/reprise.hpp>
#include <vector>

namespace serving_snippets {

using reprise::or_throw;

constexpr std::int64_t width = 32, vocabulary = 100;

at::Tensor matrix(std::int64_t rows, at::Device device) {
  return at::randn({rows, width}, device) / 4;
}

at::Tensor random_tokens(std::int64_t count, at::Device device) {
  return at::randint(vocabulary, {count}, at::device(device).dtype(at::kLong));
}

bool is_close(const at::Tensor& a, const at::Tensor& b) {
  return a.sizes() == b.sizes() && a.allclose(b, 1e-4, 1e-4);
}

/// On a GPU, there must be so many graphs, and only the calls that were recorded may have been
/// eager.
void require_graphs(const reprise::GraphedStats& stats, std::size_t count, at::Device device) {
  TORCH_CHECK(
      device.is_cpu() || (stats.captures == count && stats.eager_calls == stats.eager.early),
      stats.captures, " captures for ", count, " graphs, and ", stats.eager_calls,
      " eager calls, of which ", stats.eager.early, " were recorded");
}

struct Mlp {
  explicit Mlp(at::Device device) : weights{matrix(width, device), matrix(width, device)} {}

  at::Tensor operator()(const at::Tensor& x) const {
    return at::linear(at::linear(x, weights[0]).sigmoid(), weights[1]);
  }

  std::vector<at::Tensor> weights;
};

/// One head of attention. A token's entry in a cache is its key and its value, side by side.
struct Attention {
  explicit Attention(at::Device device) : table(at::randn({vocabulary, 3 * width}, device)) {}

  [[nodiscard]] at::Tensor entries(const at::Tensor& tokens) const {
    return at::embedding(table, tokens).slice(1, width);
  }
  [[nodiscard]] at::Tensor attend(const at::Tensor& tokens, const at::Tensor& past,
                                  const at::Tensor& visible) const {
    const at::Tensor queries = at::embedding(table, tokens).slice(1, 0, width);
    const at::Tensor scores = at::linear(queries, past.slice(1, 0, width)) / width;
    return scores.masked_fill(~visible, -1e9).softmax(1).mm(past.slice(1, width));
  }
  /// Each token sees itself and those before it.
  [[nodiscard]] at::Tensor causal(const at::Tensor& tokens) const {
    const at::Tensor places = at::arange(tokens.size(0), tokens.device());
    return attend(tokens, entries(tokens), places <= places.unsqueeze(1));
  }

  at::Tensor table;
};

void static_fields(at::Device device) {
  const at::Tensor books = matrix(50, device), films = matrix(70, device), user = matrix(1, device);

  enum class Catalog : std::uint8_t { books, films };
  struct Query {
    at::Tensor user;
    reprise::Static<Catalog> catalog;
    reprise::Static<int> top_k;
  };
  auto recommend = reprise::graphed<Query>([&](const Query& in) {
    const at::Tensor& items = in.catalog.value() == Catalog::books ? books : films;
    return at::linear(in.user, items).topk(in.top_k.value());
  });
  const auto [scores, best] = or_throw(recommend({user, Catalog::films, 10}));

  TORCH_CHECK(best.equal(std::get<1>(at::linear(user, films).topk(10))));
  or_throw(recommend.prepare({Query{user, Catalog::films, 10}}));
  for (const int top_k : {10, 3, 10, 3, 10, 3}) {
    TORCH_CHECK(is_close(std::get<0>(or_throw(recommend({user, Catalog::books, top_k}))),
                         std::get<0>(at::linear(user, books).topk(top_k))));
  }
  require_graphs(recommend.stats(), 3, device);
}

void decoding(at::Device device) {
  const Attention model{device};

  struct Step {
    at::Tensor token;
    reprise::Value<std::int64_t> length;  // This token included.
    reprise::InPlace cache;               // [1024, entry]
  };
  const auto step = [&](const Step& in) {
    const at::Tensor& cache = in.cache.tensor();  // Its first 64, 256 or 1024 rows.
    const at::Tensor length = in.length.tensor();
    cache.index_copy_(0, length.view(1) - 1, model.entries(in.token));
    return model.attend(in.token, cache, at::arange(cache.size(0), device) < length);
  };
  const reprise::Buckets used{.sizes = {64, 256, 1024}, .fields = {"cache"}, .by = "length"};
  auto decode = reprise::graphed<Step>(step, {.buckets = used});

  const at::Tensor tokens = random_tokens(300, device);
  const at::Tensor cache = at::randn({1024, 2 * width}, device);
  std::vector<at::Tensor> states;
  for (const at::Tensor& token : tokens.split(1)) {
    states.push_back(or_throw(decode({token, std::ssize(states) + 1, cache})));
  }
  TORCH_CHECK(is_close(at::cat(states), model.causal(tokens)));
  require_graphs(decode.stats(), 3, device);
}

void prefilling(at::Device device) {
  const Attention model{device};

  struct Prompt {
    at::Tensor tokens;
    reprise::Value<std::int64_t> length;
    reprise::InPlace cache;
  };
  const auto read = [&](const Prompt& in) {
    // The padding is written too. Later steps mask it, and then write over it.
    in.cache.tensor().narrow(0, 0, in.tokens.size(0)).copy_(model.entries(in.tokens));
    return model.causal(in.tokens).index_select(0, in.length.tensor().view(1) - 1);
  };
  const reprise::Buckets lengths{.sizes = {16, 64}, .true_size = "length", .unchecked = {"cache"}};
  auto prefill = reprise::graphed<Prompt>(read, {.buckets = lengths});

  const at::Tensor cache = at::randn({1024, 2 * width}, device);
  for (const std::int64_t length : {11, 40, 16, 5, 57, 33, 64, 2, 14, 9, 20, 48}) {
    const at::Tensor tokens = random_tokens(length, device);
    TORCH_CHECK(is_close(or_throw(prefill({tokens, 0, cache})), model.causal(tokens).slice(0, -1)));
    TORCH_CHECK(is_close(cache.narrow(0, 0, length), model.entries(tokens)));
  }
  require_graphs(prefill.stats(), 2, device);
}

void paging(at::Device device) {
  constexpr std::int64_t page_size = 4;
  const Attention model{device};

  struct Step {
    at::Tensor token;
    at::Tensor pages;                     // This conversation's, in order.
    reprise::Value<std::int64_t> length;  // This token included.
    reprise::InPlace pool;                // [all pages * page_size, entry]
  };
  const auto step = [&](const Step& in) {
    const at::Tensor length = in.length.tensor(), pool = in.pool.tensor();
    const auto rows = (in.pages.unsqueeze(1) * page_size + at::arange(page_size, device)).flatten();
    pool.index_copy_(0, rows.index_select(0, length.view(1) - 1), model.entries(in.token));
    const at::Tensor visible = at::arange(rows.size(0), device) < length;
    return model.attend(in.token, pool.index_select(0, rows), visible);
  };
  // Tables are padded with page 0, which no conversation is given.
  const reprise::Buckets tables{.sizes = {4, 16}, .fields = {"pages"}};
  auto decode = reprise::graphed<Step>(step, {.buckets = tables});

  struct Conversation {
    at::Tensor tokens, pages;
    std::vector<at::Tensor> states{};
  };
  const at::Tensor pool = at::randn({25 * page_size, 2 * width}, device);
  const auto advance = [&](Conversation& each) {
    const std::int64_t done = std::ssize(each.states);
    const at::Tensor pages = each.pages.narrow(0, 0, done / page_size + 1);
    each.states.push_back(
        or_throw(decode({each.tokens.narrow(0, done, 1), pages, done + 1, pool})));
  };
  const at::Tensor pages = (at::randperm(24) + 1).to(device);
  Conversation first{random_tokens(44, device), pages.slice(0, 0, 12)};
  Conversation second{random_tokens(24, device), pages.slice(0, 12)};
  for (int i = 0; i < 20; ++i) advance(first);
  require_graphs(decode.stats(), 2, device);
  for (int i = 0; i < 24; ++i) {
    advance(second);
    advance(first);
  }
  require_graphs(decode.stats(), 2, device);
  for (const Conversation& each : {first, second}) {
    TORCH_CHECK(is_close(at::cat(each.states), model.causal(each.tokens)));
  }
}

void ragged_tables(at::Device device) {
  const std::vector tables{matrix(vocabulary, device), matrix(vocabulary, device)};

  struct Bags {
    std::vector<at::Tensor> indices;  // For each table, its bags one after another.
    at::Tensor ends;                  // [tables, batch]
  };
  const auto look_up = [&](const Bags& in) {
    // With a 0 in front, the ends are the offsets of one more bag, which takes all the padding.
    const std::vector<at::Tensor> offsets = at::constant_pad_nd(in.ends, {1, 0}).unbind();
    std::vector<at::Tensor> sums;
    for (std::size_t i = 0; i < tables.size(); ++i) {
      sums.push_back(std::get<0>(at::embedding_bag(tables[i], in.indices[i], offsets[i])));
    }
    return at::cat(sums, 1).slice(0, 0, -1);
  };

  const reprise::Buckets indices{.sizes = {64, 256}, .fields = {"indices"}, .ragged = true};
  const reprise::Buckets batch{
      .dim = 1, .sizes = {8, 32}, .fields = {"ends"}, .pads = {{"ends", reprise::last_element}}};
  auto embed = reprise::graphed<Bags>(look_up, {.buckets = {indices, batch}});

  // The bags of the second table have 5 to 8 indices, so these requests fall into two graphs.
  for (const std::int64_t size : {5, 20, 8, 3, 27, 19, 22, 6, 4, 7, 5, 21, 25, 24}) {
    const at::Tensor lengths = at::stack({at::randint(1, 5, {size}), at::randint(5, 9, {size})});
    Bags request{{}, lengths.to(at::kLong).cumsum(1).to(device)};
    std::vector<at::Tensor> sums;
    for (const at::Tensor& ends : request.ends.unbind()) {
      const at::Tensor all = random_tokens(ends[-1].item<std::int64_t>(), device);
      std::vector<at::Tensor> bags =
          at::embedding(tables[sums.size()], all).tensor_split(ends.slice(0, 0, -1).cpu());
      for (at::Tensor& bag : bags) bag = bag.sum(0);
      request.indices.push_back(all);
      sums.push_back(at::stack(bags));
    }
    TORCH_CHECK(is_close(or_throw(embed(request)), at::cat(sums, 1)));
  }
  require_graphs(embed.stats(), 2, device);
}

void masked_mean(at::Device device) {
  const Mlp model{device};

  struct Text {
    at::Tensor states;  // [batch, length, width]
    at::Tensor real{};  // [length], false for padding. The caller leaves it undefined.
  };
  const auto mean = [&](const Text& in) {
    return (model(in.states) * in.real.unsqueeze(1)).sum(1) / in.real.sum();
  };
  const reprise::Buckets lengths{.dim = 1, .sizes = {16, 64}, .mask = "real"};
  auto summarize = reprise::graphed<Text>(mean, {.buckets = lengths});

  for (const std::int64_t length : {9, 16, 40, 3, 33, 64, 5, 12, 7, 50, 21, 100}) {
    if (length > 64) require_graphs(summarize.stats(), 2, device);
    const at::Tensor states = at::randn({2, length, width}, device);
    TORCH_CHECK(is_close(or_throw(summarize({states})), model(states).mean(1)));
  }
}

void starting_up(at::Device device) {
  const Mlp model{device};

  const reprise::Buckets batch{.sizes = {1, 4, 16, 64}};
  auto net = reprise::graphed<at::Tensor>(model, {.buckets = batch});
  std::vector<at::Tensor> examples;
  for (const std::int64_t rows : batch.sizes) examples.push_back(at::randn({rows, width}, device));
  or_throw(net.prepare(examples));  // Captures each bucket, and checks its padding.

  require_graphs(net.stats(), 4, device);
  for (const std::int64_t rows : {1, 3, 9, 50}) {
    const at::Tensor x = matrix(rows, device);
    TORCH_CHECK(is_close(or_throw(net(x)), model(x)));
  }
  require_graphs(net.stats(), 4, device);

  auto strict = reprise::graphed<at::Tensor>(model, {.buckets = batch, .on_demand = false});
  or_throw(strict.prepare(examples));  // No later call captures, tunes or checks.
  or_throw(strict(matrix(9, device)));
  require_graphs(strict.stats(), 4, device);
}

void swapping_in_place(at::Device device) {
  const Mlp model{device}, update{device};
  const at::Tensor x = matrix(4, device);

  auto net = reprise::graphed<at::Tensor>(model);
  or_throw(net.prepare({x}));
  const at::Tensor before = or_throw(net(x));
  for (std::size_t i = 0; i < model.weights.size(); ++i) {
    model.weights[i].copy_(update.weights[i]);  // Between two requests, on their stream.
  }
  const at::Tensor after = or_throw(net(x));  // The same graph, with the new weights.

  TORCH_CHECK(is_close(after, update(x)) && !is_close(before, after));
  require_graphs(net.stats(), 1, device);
}

void swapping_graphs(at::Device device) {
  const Mlp old_model{device}, new_model{device};
  const std::vector examples{matrix(4, device)};

  using Net = reprise::Graphed<at::Tensor, at::Tensor>;
  std::shared_ptr<Net> current;
  std::mutex mutex;
  const auto load = [&](const Mlp& model) {  // On any thread, while requests go on.
    auto next = std::make_shared<Net>(reprise::graphed<at::Tensor>(model));
    or_throw(next->prepare(examples));
    const std::scoped_lock lock{mutex};
    current.swap(next);
  };
  const auto serve = [&](const at::Tensor& x) {
    std::unique_lock lock{mutex};
    const std::shared_ptr<Net> net = current;
    lock.unlock();
    return or_throw((*net)(x));
  };

  const at::Tensor x = matrix(4, device), before = old_model(x), after = new_model(x);
  load(old_model);
  TORCH_CHECK(is_close(serve(x), before));
  std::future<void> loading = std::async(std::launch::async, load, new_model);
  while (loading.wait_for(std::chrono::milliseconds{1}) != std::future_status::ready) {
    const at::Tensor answer = serve(x);
    TORCH_CHECK(is_close(answer, before) || is_close(answer, after));
  }
  loading.get();
  TORCH_CHECK(is_close(serve(x), after));
  require_graphs(current->stats(), 1, device);
}

void counting(at::Device device) {
  const Mlp model{device};
  auto net = reprise::graphed<at::Tensor>(model, {.on_fallback = [](const reprise::Error&) {}});
  for (std::int64_t rows = 1; rows <= 40; ++rows) {
    const at::Tensor x = matrix(rows, device);
    TORCH_CHECK(is_close(or_throw(net(x)), model(x)));
  }

  const reprise::GraphedStats stats = net.stats();
  if (stats.eager.cost > stats.replays) {
    std::cout << stats.eager.cost << " of " << stats.replays + stats.eager_calls
              << " calls ran eagerly, as a capture would not have paid. Add buckets.\n";
  }

  TORCH_CHECK(device.is_cpu() ? stats.eager.cost == 0 : stats.eager.cost > stats.replays);
}

}  // namespace serving_snippets

int main() try {
  using namespace serving_snippets;
  torch::manual_seed(0);
  const at::Device device = torch::cuda::is_available() ? at::kCUDA : at::kCPU;
  for (const auto part : {static_fields, decoding, prefilling, paging, ragged_tables, masked_mean,
                          starting_up, swapping_in_place, swapping_graphs, counting}) {
    part(device);
  }
  std::cout << "All parts equal eager mode, on " << device << ".\n";
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
