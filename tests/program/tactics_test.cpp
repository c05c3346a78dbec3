// Kernels with folds: their source, and on a GPU the accuracy of every tactic.

#include <algorithm>
#include <string>
#include <vector>

#include "program/restated.hpp"
#include "reprise/program/accuracy.hpp"

#if REPRISE_HAS_CUDA
#include "reprise/capture/backend.hpp"
#endif

#include "support/test.hpp"

namespace tactics_test {

using namespace reprise::detail;
using namespace test::fast_programs;
using at::Tensor;

TEST_CASE("TF32 is used only where the call allows it and tactics fit the card") {
  const auto source = [](const std::string& name) {
    const std::vector<Loop> loops = Fast{use_named(name), at::kFloat}.schedule[0].loops();
    return plan_launch(loops, tactics_for(loops, hopper)[0]).source;
  };
  CHECK_NE(source("linear").find("double sums"), std::string::npos);
  CHECK_NE(source("padded").find("float sums"), std::string::npos);
}

TEST_CASE("each card gets only the tactics that it runs well") {
  const auto tactics = [](at::ScalarType dtype, const Card& card) {
    return tactics_for(Fast{use_named("linear"), dtype}.schedule[0].loops(), card);
  };
  // Floats go through the instructions for float64, which these cards lack or are slow at.
  for (const Card& card : {t4, a100, rtx_4090, rtx_5090}) CHECK(tactics(at::kFloat, card).empty());
  CHECK_FALSE(tactics(at::kFloat, hopper).empty());
  CHECK(tactics(at::kHalf, t4).empty());

  const Fast long_sums{[a = at::ones({16, 8192}, at::kHalf), b = at::ones({8192, 16}, at::kHalf)] {
    return a.mm(b);
  }};
  const Card little_memory{80, 108, 8 << 10, false, 2};
  for (const Card& card : {a100, rtx_4090, hopper, rtx_5090, little_memory}) {
    INFO("architecture ", card.architecture);
    const std::vector<Loop> loops = long_sums.schedule[0].loops();
    const std::vector<Tactic> chosen = tactics_for(loops, card);
    REQUIRE_FALSE(chosen.empty());
    const auto in_cluster = [](const Tactic& tactic) { return tactic.tiling.value().cluster > 1; };
    CHECK_EQ(std::ranges::any_of(chosen, in_cluster), card.clusters);
    for (const Tactic& tactic : chosen)
      CHECK_LE(plan_launch(loops, tactic).shared_bytes, card.shared_bytes);
  }
}

TEST_CASE("products share their code only if they take equally many blocks") {
  const auto functions_for = [](std::int64_t other_batch) {
    std::vector<Loop> loops;
    for (const std::int64_t batch : {std::int64_t{3}, other_batch}) {
      const Fast product{[a = at::ones({batch, 32, 32})] { return a.bmm(a); }};
      loops.push_back(product.schedule[0].loops().at(0));
    }
    const std::string source = plan_launch(loops, tactics_for(loops, hopper).at(0)).source;
    return (source.find("void loop0") != std::string::npos) +
           (source.find("void loop1") != std::string::npos);
  };
  CHECK_EQ(functions_for(3), 1);
  CHECK_EQ(functions_for(5), 2);
}

TEST_CASE("floats are summed in float64 only on a card that is fast at it") {
  const auto sums_in = [](at::ScalarType dtype, const Card& card) {
    const Fast fast{[x = at::ones({8, 300}, dtype)] { return x.mean(1); },
                    {},
                    Means::generated,
                    with_habits({.wide_sums = card.has_fast_float64()})};
    const std::vector<Loop> loops = fast.schedule[0].loops();
    return folds_of(loops[0]).at(0)->dtype;
  };
  for (const Card& card : {a100, hopper}) CHECK((sums_in(at::kFloat, card) == at::kDouble));
  for (const Card& card : {t4, rtx_4090, rtx_5090}) {
    CHECK((sums_in(at::kFloat, card) == at::kFloat));
    CHECK((sums_in(at::kDouble, card) == at::kDouble));
  }
}

TEST_CASE("a fold whose own indices reach over 2 GiB gets no kernel") {
  const auto columns_of = [](std::int64_t rows) {
    const Strided in{nullptr, 1U << 20U, at::kFloat, {rows, 4096}, {4096, 1}};
    Reduction sum{{nullptr, 256, at::kFloat, {1, 4096}, {0, 1}}, {true, false}, {in}};
    Statements statements;
    sum.store(sum.sum(sum.each(in)), statements);
    return statements;
  };
  CHECK(fits_kernel(columns_of(130000)));
  CHECK_FALSE(fits_kernel(columns_of(140000)));
}

TEST_CASE("an error counts against eager's and so does a lost NaN or one wrong element") {
  at::manual_seed(3);
  const Tensor exact = at::randn({4000}, at::kDouble);
  const auto noisy = [&](double size) {
    return (exact + at::randn_like(exact) * size).to(at::kFloat);
  };
  const auto accepts = [&](const Tensor& own, const Tensor& eager, const Tensor& truth) {
    Errors errors;
    errors.add(truth, eager, own);
    return errors.acceptable();
  };
  const auto with = [](const Tensor& x, double value) {
    return x.index_fill(0, at::tensor({7}, at::kLong), value);
  };
  CHECK(accepts(noisy(1.7e-4), noisy(1e-4), exact));
  CHECK_FALSE(accepts(noisy(2.3e-4), noisy(1e-4), exact));
  CHECK_FALSE(accepts(with(noisy(1e-5), exact[7].item<double>() + 0.02), noisy(1e-4), exact));
  CHECK_FALSE(accepts(with(noisy(0), NAN), noisy(1e-4), exact));
  CHECK_FALSE(accepts(noisy(0), with(noisy(1e-4), NAN), with(exact, NAN)));
  CHECK(accepts(with(noisy(0), NAN), with(noisy(1e-4), NAN), with(exact, NAN)));
}

#if REPRISE_HAS_CUDA
TEST_CASE("NVRTC compiles each kind of kernel with folds") {
  for (const char* name : {"linear", "stem", "depthwise", "gated row", "layer norm", "truth"}) {
    const std::vector<Loop> loops = Fast{use_named(name), at::kBFloat16}.schedule[0].loops();
    const Tactic tactic =
        needs_tiles(loops[0]) ? Tactic{128, 1 << 16, Tiling{1, 2, 1, 2, 2, 2}} : Tactic{};
    const std::string kernel{fused_kernel_name};
    CHECK_NOTHROW(compile_source(with_support(plan_launch(loops, tactic).source, rule_helpers),
                                 {kernel}, 90));
  }
}

TEST_CASE(
    "NVRTC compiles the likeliest kernels of other cards, and those that skip their padding") {
  for (const Card& card : {t4, a100, rtx_4090, rtx_5090}) {
    const Habits habits{.skips_padding = true, .wide_sums = card.has_fast_float64()};
    for (const auto& [name, dtype] : {std::pair{"padded", at::kHalf}, {"layer norm", at::kFloat}}) {
      const test::FoldUse& use = use_named(name);
      const Fast fast{[&, tensors = use.tensors(dtype)] { return use.body(tensors); },
                      {},
                      Means::generated,
                      with_habits(habits)};
      const std::vector<Loop> loops = fast.schedule[0].loops();
      const std::vector<Tactic> tactics = tactics_for(loops, card);
      if (tactics.empty() && card.architecture == t4.architecture) continue;
      const std::string source =
          with_support(plan_launch(loops, tactics.at(0)).source, rule_helpers);
      CHECK_NOTHROW(compile_source(source, {std::string{fused_kernel_name}}, card.architecture));
    }
  }
}

/// Of 37 queries, with a bias and a causal mask.
Fast attention_in(at::ScalarType dtype) {
  return Fast{[x = at::ones({2, 37, 3, 72}, dtype), keys = at::ones({2, 37, 3, 72}, dtype),
               bias = at::ones({2, 3, 37, 64}, dtype).narrow(3, 0, 37)] {
    return attend(x, keys, bias, true).sin();
  }};
}

TEST_CASE("NVRTC compiles attention") {
  for (const auto dtype : {at::kFloat, at::kBFloat16}) {
    const std::vector<Loop> loops = attention_in(dtype).schedule[0].loops();
    const std::string source = plan_launch(loops, tactics_for(loops, hopper).at(0)).source;
    CHECK_NOTHROW(
        compile_source(with_support(source, rule_helpers), {std::string{fused_kernel_name}}, 90));
  }
}

/// With every way to share out a tile, whether or not an estimate would choose it.
std::vector<Tactic> many_tactics(const std::vector<Loop>& loops, const Card& card) {
  std::vector<Tactic> tactics = tactics_for(loops, card);
  if (!std::ranges::any_of(loops, needs_tiles)) return tactics;
  tactics.resize(std::min<std::size_t>(tactics.size(), 1));
  for (const Tiling& tiling : {Tiling{1, 1, 1, 1, 4, 8}, {2, 4, 2, 2, 1}, {1, 2, 1, 2, 2, 2}}) {
    if (card.architecture >= 90) tactics.push_back({32 * tiling.warps(), 1 << 16, tiling});
  }
  return tactics;
}

void check_tactics(const std::vector<test::FoldUse>& uses, at::ScalarType dtype) {
  const c10::Device device{at::kCUDA, 0};
  const auto context = open_context(device);
  Sampler sampler{*context};
  const Card card = card_of(0);
  std::vector<Fast> programs;
  std::vector<std::string> sources;
  for (const test::FoldUse& use : uses) {
    const Fast& fast = programs.emplace_back(
        [&, tensors = use.tensors(dtype)] { return use.body(tensors); }, Repack{}, Means::generated,
        [&, platform = Platform{device}](Program& program) {
          Optimization{[&](Workshop& workshop) { learn_habits(program, platform, workshop); },
                       nullptr}
              .finish(*context);
        });
    for (const Group& group : fast.schedule) {
      const std::vector<Loop> loops = group.loops();
      for (const Tactic& tactic :
           has_folds(loops) ? many_tactics(loops, card) : std::vector<Tactic>{})
        sources.push_back(plan_launch(loops, tactic).source);
    }
  }
  Background::get().in_parallel(
      sources.size(), [&](std::size_t i) { (void)compile_fused(sources[i], card.architecture); });
  CHECK_GT(sources.size(), uses.size());

  for (std::size_t i = 0; i < uses.size(); ++i) {
    for (const Group& group : programs[i].schedule) {
      const std::vector<Loop> loops = group.loops();
      for (const Tactic& tactic :
           has_folds(loops) ? many_tactics(loops, card) : std::vector<Tactic>{}) {
        const auto fault = inaccuracy(sampler, programs[i].program, group, [&](Rehearsal& on) {
          BoundKernel{plan_launch(on.loops(), tactic), 0}();
        });
        INFO(uses[i].name, " in ", c10::toString(dtype), " with ", tactic.threads,
             " threads, cluster ", tactic.tiling ? tactic.tiling->cluster : 0);
        CHECK_EQ(fault.value_or(""), "");
      }
    }
  }
}

GPU_TEST("every tactic for a product is as accurate as libtorch") {
  for (const auto dtype : {at::kFloat, at::kBFloat16, at::kHalf, at::kDouble})
    check_tactics(test::product_uses(), dtype);
}

GPU_TEST("every tactic for attention is as accurate as libtorch") {
  const auto context = open_context({at::kCUDA, 0});
  Sampler sampler{*context};
  for (const auto dtype : {at::kFloat, at::kHalf}) {
    const Fast fast = attention_in(dtype);
    const std::vector<Loop> loops = fast.schedule[0].loops();
    for (const Tactic& tactic : tactics_for(loops, card_of(0))) {
      const auto launch = [&](Rehearsal& on) { BoundKernel{plan_launch(on.loops(), tactic), 0}(); };
      CHECK_EQ(inaccuracy(sampler, fast.program, fast.schedule[0], launch).value_or(""), "");
    }
  }
}

GPU_TEST("every tactic for a window is as accurate as libtorch") {
  for (const auto dtype : {at::kFloat, at::kHalf}) check_tactics(test::window_uses(), dtype);
}

GPU_TEST("every tactic for a reduction is as accurate as libtorch") {
  std::vector<test::FoldUse> uses = test::reduction_uses();
  for (const auto dtype : {at::kFloat, at::kDouble}) check_tactics(uses, dtype);
  // The CPU, which describes the calls here, saves a norm's statistics in another dtype.
  std::erase_if(uses, [](const test::FoldUse& use) { return use.name == "layer norm backward"; });
  check_tactics(uses, at::kBFloat16);
}
#endif

}  // namespace tactics_test
