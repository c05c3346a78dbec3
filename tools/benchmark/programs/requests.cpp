// What a server meets: requests that never repeat, first requests, captures and new weights in the
// midst of traffic, and large caches.
#include <cstdlib>
#include <future>
#include <memory>
#include <mutex>
#include <thread>

#include "request_models.hpp"
#include "suite.hpp"
#include "whole_runs.hpp"

namespace {

using at::Tensor;
using bench::Recommender;
using bench::Tensors;
using bench::Transformer;
using reprise::Buckets;
using reprise::or_throw;

/// Microseconds until the result of `call` is there.
double latency(const bench::Call& call) {
  bench::synchronize();
  return 1e6 * bench::seconds([&] {
           call();
           bench::synchronize();
         });
}

/// What a process pays once, such as loading NVRTC.
void first_capture() {
  const Tensor x = at::randn({8, 8}, at::kCUDA);
  const auto body = [](const Tensor& in) { return in.mm(in).sin().cos(); };
  bench::require_close("reprise", {or_throw(reprise::graphed<Tensor>(body)(x))}, {body(x)});
}

void ragged_buckets(bench::Suite& suite) {
  struct Ported {
    Tensor dense;
    Tensors indices;
    Tensor ends;
  };
  const Recommender model;
  const auto body = [&](const Ported& in) {
    return model({in.dense, in.indices, at::constant_pad_nd(in.ends, {1, 0})});
  };
  const Buckets indices{.sizes = {256, 512, 1024}, .fields = {"indices"}, .ragged = true};
  const Buckets batch{.dim = 1,
                      .sizes = {16, Recommender::most_candidates},
                      .fields = {"dense", "ends"},
                      .pads = {{"ends", reprise::last_element}}};
  const auto net = reprise::graphed<Ported>(body, {.buckets = {indices, batch}});

  const auto requests = Recommender::random_requests(200);
  std::vector<Ported> ported;
  for (const auto& [dense, lists, offsets] : requests) {
    std::vector<int64_t> totals;
    for (const Tensor& list : lists) totals.push_back(list.size(0));
    const Tensor last = at::tensor(totals, offsets.options()).unsqueeze(1);
    ported.push_back({dense, lists, at::cat({offsets.slice(1, 1), last}, 1)});
  }
  Tensors answers, expected;
  for (const Ported& request : ported) answers.push_back(or_throw(net(request)));
  for (const auto& request : requests) expected.push_back(model(request));
  bench::require_close("ragged buckets", {at::cat(answers)}, {at::cat(expected)});

  for (const auto timing : {bench::Timing::latency, bench::Timing::back_to_back}) {
    size_t eager_calls = 0, calls = 0;
    const size_t replays = net.stats().replays;
    const auto us = bench::medians({[&] { model(requests[eager_calls++ % requests.size()]); },
                                    [&] { or_throw(net(ported[calls++ % ported.size()])); }},
                                   timing);
    const auto replayed = static_cast<double>(net.stats().replays - replays);
    suite.row(timing == bench::Timing::latency ? "Latency" : "Back to back",
              {static_cast<double>(net.stats().captures),
               100 * replayed / static_cast<double>(calls), us[0], us[1], us[0] / us[1]});
  }
}

void prepared(bench::Suite& suite) {
  struct Text {
    Tensor tokens, real;
  };
  const Transformer model{4, 4};
  const Buckets lengths{
      .dim = 1, .sizes = {32, 64, 128, 256}, .fields = {"tokens"}, .mask = "real"};
  const auto net = reprise::graphed<Text>(
      [&](const Text& in) { return model(in.tokens, in.real.view({1, 1, 1, -1})); },
      {.buckets = lengths});
  std::vector<Text> examples;
  for (const int64_t size : lengths.sizes) {
    examples.push_back({Transformer::random_tokens({1, size}), {}});
  }
  or_throw(net.prepare(examples));

  for (const int64_t size : lengths.sizes) {
    const Text request{Transformer::random_tokens({1, size * 5 / 8}), {}};
    Tensor answer;
    const double first = latency([&] { answer = or_throw(net(request)); });
    const double steady =
        bench::medians({[&] { or_throw(net(request)); }}, bench::Timing::latency, 0.1)[0];
    bench::require_close("a first request", {answer}, {model(request.tokens)});
    suite.row(c10::str(request.tokens.size(1), " tokens as ", size),
              {first, steady, first / steady});
  }
  TORCH_CHECK(net.stats().eager_calls == 0, "some requests ran eagerly");
}

enum class Holder : std::uint8_t { one_input, input_per_layer, body };

/// Sixteen conversations take a step, with a cache of 4 GiB. The first to run compiles the kernels.
void large_cache(bench::Suite& suite, const std::string& name, Holder holder, bool zeros) {
  constexpr int64_t layers = 16, batch = 16, heads = 16, context = 4096, position = 3000;
  struct Step {
    Tensor tokens;
    reprise::Value<int64_t> position;
    std::vector<reprise::InPlace> caches;
  };
  const Transformer model{layers, heads, at::kBFloat16};
  const double without_cache = bench::reserved_bytes();
  const int64_t parts = holder == Holder::input_per_layer ? layers : 1;
  Tensors caches;
  double bytes = 0;
  while (std::ssize(caches) < parts) {
    caches.push_back(at::zeros({layers / parts, 2, batch, heads, context, Transformer::head_size},
                               at::device(at::kCUDA).dtype(at::kBFloat16)));
    if (!zeros) caches.back().normal_();
    bytes += static_cast<double>(caches.back().nbytes());
  }
  const auto body = [&](const Step& in) {
    const Tensor place = in.position.tensor().view(1);
    const Tensor visible = at::arange(context, at::kCUDA).unsqueeze(0) <= place;
    return model(
        in.tokens, [&](int64_t layer, const auto& query, const auto& key, const auto& value) {
          const Tensor& part = in.caches.empty() ? caches[0] : in.caches[layer % parts].tensor();
          const Tensor keys = part[layer / parts][0], values = part[layer / parts][1];
          keys.index_copy_(2, place, key);
          values.index_copy_(2, place, value);
          return at::scaled_dot_product_attention(query, keys, values, visible);
        });
  };
  Step step{Transformer::random_tokens({batch, 1}), position, {}};
  if (holder != Holder::body) step.caches = {caches.begin(), caches.end()};
  // Gives the logits and what the step has written, and takes that back.
  const auto outcome = [&](const std::function<Tensor()>& run) {
    Tensors before;
    for (const Tensor& cache : caches) before.push_back(cache.select(4, position).clone());
    Tensors result{run()};
    for (size_t i = 0; i < caches.size(); ++i) {
      result.push_back(caches[i].select(4, position).clone());
      caches[i].select(4, position).copy_(before[i]);
    }
    return result;
  };
  const Tensors expected = outcome([&] { return body(step); });

  namespace allocator = c10::cuda::CUDACachingAllocator;
  const auto net = reprise::graphed<Step>(body);
  double us = 0, peak = 0;
  const Tensors first = outcome([&] {
    Tensor logits;
    allocator::emptyCache();
    allocator::resetPeakStats(c10::cuda::current_device());
    us = latency([&] { logits = or_throw(net(step)); });
    const auto stats = allocator::getDeviceStats(c10::cuda::current_device());
    peak = static_cast<double>(stats.reserved_bytes[0].peak) - without_cache;
    return logits;
  });
  bench::require_close(name, first, expected, 4e-2);  // This attention kernel varies by itself.
  TORCH_CHECK(net.stats().captures == 1, name, ": the first call did not capture");
  suite.row(name, {us / 1e6, bytes / bench::mebibyte, peak / bench::mebibyte, peak / bytes},
            bench::at_most(1.5));
}

void paged(bench::Suite& suite) {
  constexpr int64_t layers = 12, heads = 8, page = 16, most_pages = 8, conversations = 21;
  constexpr int64_t pages = 1 + conversations * most_pages;
  struct Step {
    Tensor token, table;
    reprise::Value<int64_t> length;
    reprise::InPlace pool;
  };
  const Transformer model{layers, heads};
  const auto body = [&](const Step& in) {
    const Tensor length = in.length.tensor();
    const Tensor places = (in.table.unsqueeze(1) * page + at::arange(page, at::kCUDA)).flatten();
    const Tensor newest = places.index_select(0, length.view(1) - 1);
    const Tensor visible = at::arange(places.size(0), at::kCUDA).unsqueeze(0) < length;
    return model(
        in.token, [&](int64_t layer, const auto& query, const auto& key, const auto& value) {
          const Tensor keys = in.pool.tensor()[layer][0], values = in.pool.tensor()[layer][1];
          keys.index_copy_(2, newest, key);
          values.index_copy_(2, newest, value);
          return at::scaled_dot_product_attention(query, keys.index_select(2, places),
                                                  values.index_select(2, places), visible);
        });
  };
  const auto net = reprise::graphed<Step>(
      body, {.buckets = Buckets{.sizes = {most_pages}, .fields = {"table"}}});

  // Random values stand for the prompts. Page 0 is nobody's, as it pads the tables.
  const Tensor pool =
      at::randn({layers, 2, 1, heads, pages * page, Transformer::head_size}, at::kCUDA);
  const Tensor eager_pool = pool.clone();
  const Tensor tables = (at::randperm(pages - 1) + 1).view({conversations, -1}).to(at::kCUDA);
  std::mt19937 random{0};
  const auto first_step = [&](int64_t conversation) {
    const int64_t length = std::uniform_int_distribution<int64_t>{1, most_pages * page}(random);
    Step step{Transformer::random_tokens({1, 1}),
              tables[conversation].narrow(0, 0, (length + page - 1) / page), length, pool};
    Tensor logits;
    const double us = latency([&] { logits = or_throw(net(step)); });
    step.pool = eager_pool;
    bench::require_close("a paged cache", {logits, pool}, {body(step), eager_pool});
    return us / 1e3;
  };
  first_step(0);  // Compiles the kernels, which a capture for a new conversation need not do.
  net.clear();
  const double capture = first_step(0);
  const size_t captures = net.stats().captures;
  std::vector<double> ms;
  for (int64_t i = 1; i < conversations; ++i) ms.push_back(first_step(i));
  const double median = bench::median(ms);
  suite.row("Paged cache", {capture, median, std::ranges::max(ms), capture / median});
  TORCH_CHECK(net.stats().captures == captures && net.stats().eager_calls == 0,
              "a new conversation was not replayed");
}

void traffic(bench::Suite& suite) {
  using Net = reprise::Graphed<Tensor, Tensor>;
  const c10::cuda::CUDAStream other = c10::cuda::getStreamFromPool();
  const c10::cuda::CUDAStreamGuard own{c10::cuda::getStreamFromPool()};
  const Tensor request = Transformer::random_tokens({1, 48});
  const Tensor longer = Transformer::random_tokens({1, 80});
  Transformer model{6, 6};
  const auto load = [&] {
    auto net = std::make_shared<Net>(reprise::graphed<Tensor>(model));
    or_throw(net->prepare({request}));
    return net;
  };
  std::mutex mutex;
  std::shared_ptr<Net> serving = load();
  const auto current = [&] {
    const std::scoped_lock lock{mutex};
    return serving;
  };

  const auto during = [&](const std::string& name, const bench::Call& event) {
    Tensor answer;
    const bench::Call send = [&] { answer = or_throw((*current())(request)); };
    for (int i = 0; i < 20; ++i) latency(send);
    std::future<double> ms = std::async(std::launch::async, [&] {
      const c10::InferenceMode inference;
      const c10::cuda::CUDAStreamGuard guard{other};
      return latency(event) / 1e3;
    });
    std::vector<double> us;
    for (bool over = false; !over; us.push_back(latency(send))) {
      over = ms.wait_for(std::chrono::seconds{0}) == std::future_status::ready;
    }
    const double lasted = ms.get();
    bench::require_close(name, {answer}, {model(request)});
    suite.row(name,
              {lasted, static_cast<double>(us.size()), bench::median(us), std::ranges::max(us)});
  };

  during("Nothing", [] { std::this_thread::sleep_for(std::chrono::seconds{1}); });
  Tensor answer;
  during("A capture of a new shape", [&] { answer = or_throw((*current())(longer)); });
  bench::require_close("the new shape", {answer}, {model(longer)});
  TORCH_CHECK(serving->stats().captures == 2, "the new shape was not captured");
  during("A swap of the weights", [&] {
    model = Transformer{6, 6};
    std::shared_ptr<Net> net = load();
    {
      const std::scoped_lock lock{mutex};
      serving.swap(net);
    }
    // The old graphs are destroyed here, and not by the request that uses them last.
    while (net.use_count() > 1) std::this_thread::yield();
  });
}

}  // namespace

int main(int argc, char** argv) {
  bench::Suite suite{argc, argv};
  const c10::InferenceMode inference;
  if (!bench::reporting_failure(first_capture)) return 1;

  suite.table("A whole run through a plain graphed, s",
              {"captures", "replays", "eager", "graphed", "ratio"});
  suite.run("ragged", [&] { bench::whole_run::ragged(suite); });
  suite.run("growing", [&] { bench::whole_run::growing(suite); });
  suite.run("keys", [&] { bench::whole_run::keys(suite); });
  suite.run("weights", [&] { bench::whole_run::weights(suite); });
  suite.run("branches", [&] { bench::whole_run::branches(suite); });

  suite.table("The recommender with ragged buckets, us a request",
              {"captures", "replayed, %", "eager", "graphed", "speed-up"});
  suite.run("buckets", [&] { ragged_buckets(suite); });

  suite.table("A padded request after prepare, us", {"first", "median", "ratio"});
  suite.run("prepare", [&] { prepared(suite); });

  suite.table("The first decode step with a large cache",
              {"s", "cache, MiB", "peak without weights, MiB", "ratio"});
  const auto cache = [&](const std::string& name, Holder holder, bool zeros) {
    suite.run("memory", [&] { large_cache(suite, name, holder, zeros); });
  };
  cache("One InPlace of zeros", Holder::one_input, true);
  cache("One InPlace of random values", Holder::one_input, false);
  cache("An InPlace for each layer", Holder::input_per_layer, false);
  cache("Outside memory", Holder::body, false);

  suite.table("The first step of a conversation, ms",
              {"with a capture", "median without", "longest without", "capture over median"});
  suite.run("paged", [&] { paged(suite); });

  // This comes last, as a second stream slows all later graphs of the process.
  suite.table("Requests while another thread works",
              {"its ms", "requests", "median, us", "longest, us"});
  suite.run("traffic", [&] { traffic(suite); });
  return suite.finish();
}
