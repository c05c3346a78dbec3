// Kernels with folds: their source, and on a GPU the accuracy of every tactic.

#include <algorithm>
#include <array>
#include <set>
#include <string>
#include <vector>

#include "program/restated.hpp"
#include "reprise/codegen/spreading.hpp"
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
  CHECK_NE(source("linear").find("Total = double"), std::string::npos);
  CHECK_NE(source("padded").find("Total = float"), std::string::npos);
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
    const auto in_cluster = [](const Tactic& tactic) { return tactic.cluster() > 1; };
    CHECK_EQ(std::ranges::any_of(chosen, in_cluster), card.clusters);
    for (const Tactic& tactic : chosen)
      CHECK_LE(plan_launch(loops, tactic).shared_bytes, card.shared_bytes);
  }
}

TEST_CASE("products share their code only if they are alike") {
  const auto structs_for = [](std::int64_t other_batch) {
    std::vector<Loop> loops;
    for (const std::int64_t batch : {std::int64_t{3}, other_batch}) {
      const Fast product{[a = at::ones({batch, 32, 32})] { return a.bmm(a); }};
      loops.push_back(product.schedule[0].loops().at(0));
    }
    const std::string source = plan_launch(loops, tactics_for(loops, hopper).at(0)).source;
    return (source.find("struct Loop0") != std::string::npos) +
           (source.find("struct Loop1") != std::string::npos);
  };
  CHECK_EQ(structs_for(3), 1);
  CHECK_EQ(structs_for(5), 2);
}

/// The tensor maps of the likeliest pipeline for a use in float16.
std::vector<TensorMap> maps_of(const std::string& name) {
  const std::vector<Loop> loops = Fast{use_named(name), at::kHalf}.schedule.back().loops();
  return plan_launch(loops, pipeline_tactics(loops, hopper, 1).at(0)).maps;
}

TEST_CASE("the windows of a convolution are described by their corners and strides") {
  const TensorMap image = maps_of("strided pixels").at(0);
  CHECK(image.sizes == Shape{72, 19, 17, 3});
  CHECK(image.strides == Shape{2, 144, 144 * 19, 144 * 19 * 17});
  const TensorMap::Windows windows = image.windows.value();
  CHECK((windows.lower == std::array{-1, -2}));
  CHECK((windows.stride == std::array{3, 2}));
  // The last windows begin in the column 17 of 19, and in the row 14 of 17.
  CHECK((windows.upper == std::array{-1, -2}));
}

TEST_CASE("a patch of a picture is read as a few long lines") {
  const TensorMap image = maps_of("patches").at(0);
  CHECK_FALSE(image.windows);
  CHECK_EQ(image.sizes[0], 16 * 3);
}

TEST_CASE("a kernel claims a whole processor unless that parts it from a neighbour") {
  const auto spread = [](std::size_t neighbour, bool has_no_weights) {
    std::vector<FusedLaunch> launches(2);
    for (FusedLaunch& launch : launches) {
      launch.blocks = 100;
      launch.is_heavy = true;
    }
    launches[0].shared_bytes = 100 << 10;
    launches[0].has_no_weights = has_no_weights;
    launches[1].shared_bytes = neighbour << 10U;
    spread_blocks(launches, hopper);
    return hopper.resident_blocks(4, 32, static_cast<std::int64_t>(launches[0].shared_bytes));
  };
  CHECK_EQ(spread(200, false), 1);
  CHECK_EQ(spread(60, false), 1);
  CHECK_EQ(spread(120, false), 2);
  CHECK_EQ(spread(120, true), 1);
}

TEST_CASE("blocks pair up for a long sum and keep small weights for all their tiles") {
  const auto likeliest = [](std::int64_t rows, std::int64_t terms, std::int64_t columns) {
    Statement statement{{nullptr, 1U << 20U, at::kHalf, {rows, columns}, {columns, 1}}};
    const Along sum{terms, 1, 1};
    const auto x =
        statement.load({nullptr, 1U << 28U, at::kHalf, {rows, 1}, {terms, 1}}, {1, 0, 0}, sum);
    const auto w =
        statement.load({nullptr, 1U << 29U, at::kHalf, {columns}, {terms}}, {1, 0, 0}, sum);
    Statements loops;
    statement.store(statement.fold(Fold::dot, at::kFloat, sum, {x, w}), loops);
    return plan_launch(loops, pipeline_tactics(loops, hopper, 1).at(0)).source;
  };
  CHECK_NE(likeliest(2048, 3072, 768).find("is_paired = true"), std::string::npos);
  CHECK_NE(likeliest(2048, 256, 768).find("is_paired = false"), std::string::npos);
  CHECK_NE(likeliest(200000, 256, 64).find("keeps_right = true"), std::string::npos);
  CHECK_NE(likeliest(20000, 4096, 256).find("keeps_right = false"), std::string::npos);
}

TEST_CASE("a tie in a rehearsal goes to a pipeline and then to fewer blocks") {
  const auto in_graph = [](const Tactic& tactic, std::int64_t blocks, double took) {
    return took + hidden_cost(tactic, blocks, took, hopper.processors);
  };
  const Tactic pipeline{.pipeline = Pipeline{}};
  const Tactic tiles{.tiling = Tiling{}};
  CHECK_LT(in_graph(pipeline, 96, 3.55), in_graph(tiles, 96, 3.4));
  CHECK_LT(in_graph(pipeline, 96, 4.3), in_graph(pipeline, 128, 4.25));
  CHECK_LT(in_graph(tiles, 400, 2.5), in_graph(pipeline, 96, 3.5));
  CHECK_LT(in_graph(pipeline, 500, 19.9), in_graph(pipeline, 132, 20));
}

TEST_CASE("only Hopper gets pipelines and only for operands that are aligned") {
  const auto pipelines = [](const std::string& name, const Card& card) {
    return pipeline_tactics(Fast{use_named(name), at::kHalf}.schedule[0].loops(), card, 4).size();
  };
  CHECK_EQ(pipelines("wide linear", hopper), 4);
  CHECK_EQ(pipelines("odd sizes", hopper), 0);
  for (const Card& card : {t4, a100, rtx_4090, rtx_5090})
    CHECK_EQ(pipelines("wide linear", card), 0);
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

TEST_CASE("among small results one whose terms cancel does not decide the verdict") {
  const auto accepts = [](double usual_error) {
    Errors errors;
    const auto add = [&](double exact, double eager_error, double own_error) {
      errors.add(at::full({1}, exact, at::kDouble), at::full({1}, exact + eager_error),
                 at::full({1}, exact + own_error));
    };
    for (int round = 1; round < 12; ++round) add(1.0 + round, 1e-5, usual_error);
    add(1e-3, 1e-7, 1e-5);
    return errors.acceptable();
  };
  CHECK(accepts(1e-5));
  CHECK_FALSE(accepts(3e-5));
}

#if REPRISE_HAS_CUDA
void check_compiles(const std::vector<Loop>& loops, const Tactic& tactic, const Card& card) {
  const std::string source = plan_launch(loops, tactic).source;
  CHECK_NOTHROW(compile_source(with_support(source, rule_helpers), {kernel_name_of(source)},
                               card.architecture));
}

/// The likeliest tactic of each kind, whether or not an estimate would choose it. On a card with
/// few processors, the blocks of small products take several tiles too.
std::vector<Tactic> many_tactics(const std::vector<Loop>& loops, Card card, bool is_exact = false) {
  std::vector<Tactic> tactics;
  std::set<std::vector<std::int64_t>> kinds;
  const auto add = [&](const Tactic& tactic, std::vector<std::int64_t> kind) {
    if (kinds.insert(std::move(kind)).second) tactics.push_back(tactic);
  };
  for (const std::int64_t processors : {card.processors, std::int64_t{2}}) {
    card.processors = processors;
    for (const Tactic& tactic : tactics_for(loops, card, 200)) {
      const std::int64_t shares = tactic.cluster() > 1 ? 1 : 0;
      if (const auto& own = tactic.pipeline) {
        add(tactic, {0, own->cluster > 1 ? 1 : 0, own->tiles_in_block > 1 ? 1 : 0,
                     own->groups > 1 ? 1 : 0});
        Tactic paired = tactic;
        paired.pipeline->is_paired = true;
        const auto fits = [&](const Loop& loop) {
          const std::optional<Passes> passes = Passes::of(loop);
          return !passes || PipelineLayout::of(loop, *passes, *paired.pipeline);
        };
        if (own->cluster == 1 && std::ranges::all_of(loops, fits))
          add(paired, {3, own->tiles_in_block > 1 ? 1 : 0});
      } else if (const auto& tiling = tactic.attention) {
        add(tactic, {1, shares, tiling->is_pipelined ? 1 : 0, tiling->layers > 1 ? 1 : 0});
      } else if (tactic.tiling) {
        add(tactic, {2, shares});
      } else if (processors > 2) {
        tactics.push_back(tactic);
      }
    }
  }
  if (tactics.empty() || !card.clusters || std::ranges::any_of(loops, has_attention) || is_exact)
    return tactics;
  if (!std::ranges::any_of(loops, needs_tiles)) {
    tactics.push_back({128, {1 << 20, 4, 2}});
    return tactics;
  }
  for (const Tiling& tiling : {Tiling{1, 1, 1, 1, 4, 8}, {2, 4, 2, 2, 1}})
    tactics.push_back({32 * tiling.warps(), {}, tiling});
  return tactics;
}

TEST_CASE("NVRTC compiles each kind of kernel with folds") {
  for (const char* name :
       {"stem", "depthwise", "gated row", "layer norm", "truth", "column means"}) {
    const std::vector<Loop> loops = Fast{use_named(name), at::kBFloat16}.schedule[0].loops();
    check_compiles(loops, many_tactics(loops, hopper).back(), hopper);
  }
  const std::vector<Loop> tall = Fast{use_named("filters"), at::kFloat}.schedule[0].loops();
  REQUIRE(tactics_for(tall, hopper).at(0).tall);
  check_compiles(tall, tactics_for(tall, hopper)[0], hopper);
  const std::vector<Loop> loops = Fast{use_named("wide linear"), at::kHalf}.schedule[0].loops();
  for (const Tactic& tactic : many_tactics(loops, hopper)) check_compiles(loops, tactic, hopper);
}

/// With a bias, and a causal mask if there are as many `keys` as `queries`.
Fast attention_in(
    at::ScalarType dtype, std::int64_t queries = 37, std::int64_t keys = 37,
    std::int64_t features = 72, const std::function<void(Program&)>& settle = [](Program&) {}) {
  return Fast{[x = at::ones({2, queries, 3, features}, dtype),
               others = at::ones({2, keys, 3, features}, dtype),
               bias = at::ones({2, 3, queries, round_up(keys, 16)}, dtype).narrow(3, 0, keys)] {
                return attend(x, others, bias, x.size(1) == others.size(1)).sin();
              },
              {},
              Means::generated,
              settle};
}

TEST_CASE("NVRTC compiles the likeliest kernels of each card and those that skip their padding") {
  for (const Card& card : {t4, a100, rtx_4090, b200, rtx_5090}) {
    const Habits habits{.skips_padding = true, .wide_sums = card.has_fast_float64()};
    std::vector<Fast> programs{attention_in(at::kHalf)};
    for (const auto& [name, dtype] : {std::pair{"padded", at::kHalf}, {"layer norm", at::kFloat}}) {
      const test::FoldUse& use = use_named(name);
      programs.emplace_back([&, tensors = use.tensors(dtype)] { return use.body(tensors); },
                            Repack{}, Means::generated, with_habits(habits));
    }
    for (const Fast& fast : programs) {
      const std::vector<Loop> loops = fast.schedule[0].loops();
      const std::vector<Tactic> tactics = tactics_for(loops, card);
      // That card has no tensor cores that the kernels could use.
      if (tactics.empty() && card.architecture == t4.architecture) continue;
      check_compiles(loops, tactics.at(0), card);
    }
  }
}

TEST_CASE("NVRTC compiles attention for Hopper") {
  for (const auto dtype : {at::kFloat, at::kBFloat16}) {
    const std::vector<Loop> loops = attention_in(dtype, 150, 150).schedule[0].loops();
    for (const Tactic& tactic : many_tactics(loops, hopper)) check_compiles(loops, tactic, hopper);
  }
}

/// Checks the groups with folds of each program with `many_tactics`, and gives those tactics.
std::vector<Tactic> check_tactics(const std::vector<std::pair<std::string, Fast>>& programs,
                                  bool is_exact = false) {
  struct Trial {
    const std::pair<std::string, Fast>* program;
    const Group* group;
    Tactic tactic;
  };
  const auto context = open_context({at::kCUDA, 0});
  Sampler sampler{*context};
  const Card card = card_of(0);
  std::vector<Trial> trials;
  for (const auto& program : programs) {
    for (const Group& group : program.second.schedule) {
      if (!group.folds()) continue;
      for (const Tactic& tactic : many_tactics(group.loops(), card, is_exact))
        trials.push_back({&program, &group, tactic});
    }
  }
  CHECK_GT(trials.size(), programs.size());
  Background::get().in_parallel(trials.size(), [&](std::size_t i) {
    const FusedLaunch launch = plan_launch(trials[i].group->loops(), trials[i].tactic);
    (void)compile_fused(launch.source, card.architecture);
  });
  std::vector<Tactic> tactics;
  for (const auto& [program, group, tactic] : trials) {
    INFO(program->first, " as tactic ", tactics.size(), " with ", tactic.threads, " threads");
    CHECK_EQ(
        fault_of_kernel(sampler, program->second.program, *group, tactic, is_exact).value_or(""),
        "");
    tactics.push_back(tactic);
  }
  return tactics;
}

void learn(Program& program) {
  const Platform platform{{at::kCUDA, 0}};
  Optimization{[&](Workshop& workshop) { learn_habits(program, true, platform, workshop); },
               nullptr}
      .finish(*open_context(platform.device));
}

std::vector<Tactic> check_tactics(const std::vector<test::FoldUse>& uses, at::ScalarType dtype) {
  std::vector<std::pair<std::string, Fast>> programs;
  for (const test::FoldUse& use : uses) {
    const auto body = [&, tensors = use.tensors(dtype)] { return use.body(tensors); };
    programs.emplace_back(c10::str(use.name, " in ", dtype),
                          Fast{body, {}, Means::generated, learn});
  }
  return check_tactics(programs);
}

GPU_TEST("every tactic for a product is as accurate as libtorch") {
  for (const auto dtype : {at::kFloat, at::kBFloat16, at::kHalf, at::kDouble})
    check_tactics(test::product_uses(), dtype);
}

GPU_TEST("every tactic for a tall product is as accurate as libtorch") {
  for (const auto dtype : {at::kFloat, at::kDouble}) {
    const std::vector<Tactic> tactics = check_tactics(test::tall_uses(), dtype);
    const bool has_float64_cores = card_of(0).has_tensor_cores(4, /*in_full=*/true);
    CHECK_EQ(std::ranges::any_of(tactics, [](const Tactic& each) { return each.tall.has_value(); }),
             has_float64_cores);
  }
}

GPU_TEST("every kind of pipeline is as accurate as libtorch") {
  for (const auto dtype : {at::kHalf, at::kFloat}) {
    const std::vector<Tactic> tactics = check_tactics(test::pipeline_uses(), dtype);
    const auto stays = [](const Tactic& each) {
      return each.pipeline && each.pipeline->tiles_in_block > 1;
    };
    const auto is_paired = [](const Tactic& each) {
      return each.pipeline && each.pipeline->is_paired;
    };
    CHECK_EQ(std::ranges::any_of(tactics, stays), card_of(0).has_pipelines());
    CHECK_EQ(std::ranges::any_of(tactics, is_paired), card_of(0).has_pipelines());
  }
}

GPU_TEST("every tactic for attention is as accurate as libtorch") {
  std::vector<std::pair<std::string, Fast>> programs;
  for (const auto dtype : {at::kFloat, at::kHalf}) {
    for (const auto& [queries, keys, features] :
         {std::array{37, 37, 72}, {301, 301, 64}, {3, 1301, 32}, {70, 333, 120}}) {
      programs.emplace_back(c10::str(queries, " by ", keys, " in ", dtype),
                            attention_in(dtype, queries, keys, features, learn));
    }
  }
  programs.emplace_back("wide heads", attention_in(at::kBFloat16, 65, 130, 256, learn));
  const auto is_pipelined = [](const Tactic& each) { return each.attention.value().is_pipelined; };
  CHECK_EQ(std::ranges::any_of(check_tactics(programs), is_pipelined), card_of(0).has_pipelines());
}

GPU_TEST("every tactic for a group norm in libtorch's order has its bits") {
  std::vector<std::pair<std::string, Fast>> programs;
  for (const auto dtype : {at::kFloat, at::kBFloat16}) {
    for (const Shape& sizes :
         {Shape{3, 24, 3, 3}, {3, 24, 9, 7}, {2, 40, 33, 35}, {1, 32, 64, 64}}) {
      const Tensor x = at::ones(sizes, dtype);
      const Tensor gains = at::ones({2, sizes[1]}, dtype);
      for (const bool has_channels_last : {false, true}) {
        Fast fast{[&] { return at::group_norm(x, 8, gains[0], gains[1]); },
                  {},
                  Means::generated,
                  learn,
                  /*is_exact=*/true};
        const Planes planes{Strided::of(x).range(), sizes[1], sizes[2] * sizes[3]};
        displace(fast.program.at(0), [&](Strided& tensor, std::size_t position) {
          if (position == 0 && has_channels_last) tensor = planes.moved(tensor).value();
          return position == 0;
        });
        fast.schedule = fuse(fast.program);
        programs.emplace_back(
            c10::str(c10::IntArrayRef{sizes}, " in ", dtype, has_channels_last ? ", last" : ""),
            fast);
      }
    }
  }
  check_tactics(programs, /*is_exact=*/true);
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
