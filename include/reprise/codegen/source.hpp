#pragma once

// From loops to the CUDA source of a kernel, and its parameters. `Elementwise` is the case of one
// loop with one formula.

#include <c10/util/StringUtil.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "reprise/codegen/device_code.hpp"
#include "reprise/codegen/launch_plan.hpp"
#include "reprise/codegen/loop.hpp"
#include "reprise/torch/operators.hpp"

namespace reprise::detail {

/// The name of `dtype` in a kernel, or null if kernels do not support it.
inline const char* device_type_name(at::ScalarType dtype) {
  switch (dtype) {
#define REPRISE_DEVICE_TYPE(dtype, name) \
  case at::ScalarType::dtype:            \
    return #name;
    REPRISE_DEVICE_TYPE(Bool, bool)
    REPRISE_DEVICE_TYPE(Char, int8_t)
    REPRISE_DEVICE_TYPE(Short, int16_t)
    REPRISE_DEVICE_TYPE(Int, int32_t)
    REPRISE_DEVICE_TYPE(Long, int64_t)
    REPRISE_DEVICE_TYPE(Byte, uint8_t)
    REPRISE_DEVICE_TYPE(UInt16, uint16_t)
    REPRISE_DEVICE_TYPE(UInt32, uint32_t)
    REPRISE_DEVICE_TYPE(UInt64, uint64_t)
    REPRISE_DEVICE_TYPE(Half, Half)
    REPRISE_DEVICE_TYPE(BFloat16, BFloat16)
    REPRISE_DEVICE_TYPE(Float, float)
    REPRISE_DEVICE_TYPE(Double, double)
#undef REPRISE_DEVICE_TYPE
    default:
      return nullptr;
  }
}

/// Term `value` of `loop` as `dtype`.
inline std::uint32_t converted(Loop& loop, std::uint32_t value, at::ScalarType dtype) {
  if (loop.terms[value].dtype == dtype) return value;
  const std::string formula = c10::str("template <class A> auto apply(A a) { return convert<",
                                       device_type_name(dtype), ">(a); }");
  return loop.add({Term::Kind::apply, dtype, {}, 0, intern(formula), {value}});
}

/// One of the results of an `Elementwise`, as `dtype`.
inline std::uint32_t picked(Loop& loop, std::uint32_t results, std::size_t index,
                            at::ScalarType dtype) {
  const std::string formula = c10::str("template <class A> auto apply(A a) { return convert<",
                                       device_type_name(dtype), ">(a.values[", index, "]); }");
  return loop.add({Term::Kind::apply, dtype, {}, 0, intern(formula), {results}});
}

/// The formulas of one kernel.
class Formulas {
 public:
  /// The expression for a term that applies one to variables `v0`, `v1` and so on. Each operator
  /// must round as it does alone, so a product is not merged with the next one's sum.
  [[nodiscard]] std::string call(const Loop& loop, const Term& term) {
    const auto index = std::find(texts_.begin(), texts_.end(), term.formula) - texts_.begin();
    if (index == std::ssize(texts_)) texts_.push_back(term.formula);
    std::string arguments;
    for (const std::uint32_t operand : term.operands) {
      const bool computed = loop.terms[operand].kind == Term::Kind::apply;
      arguments += c10::str(arguments.empty() ? "" : ", ", computed ? "sealed(v" : "v", operand,
                            computed ? ", zero)" : "");
    }
    return c10::str("snippet::f", index, "::apply(", arguments, ")");
  }

  [[nodiscard]] std::string definitions() const {
    std::string text;
    for (std::size_t i = 0; i < texts_.size(); ++i) {
      text += c10::str("namespace reprise::snippet::f", i, " {\n", texts_[i], "\n}\n");
    }
    return text;
  }

 private:
  std::vector<std::string_view> texts_;
};

/// Collects the formulas and loops of one kernel.
class KernelSource {
 public:
  /// `preamble` runs before the first load.
  explicit KernelSource(std::string_view preamble = {}) : preamble_(preamble) {}

  /// The body of a function that runs one block of `loop`. The operands of `variant` are its loads
  /// and numbers, and then its stores.
  [[nodiscard]] std::string code_of(const Loop& loop, const KernelVariant& variant) {
    std::string declare;
    std::string load;
    std::string compute;
    std::string outputs;
    std::string store;
    std::size_t operand = 0;
    const auto words = [&] { return c10::str("word + ", parameter_words(variant.rank, operand)); };
    const auto pack = [&] {
      return c10::str("Pack<", device_type_name(variant.dtypes.at(operand)), ", ",
                      variant.reach.at(operand) == Reach::packed ? "Width>" : "1>");
    };
    for (std::size_t i = 0; i < loop.terms.size(); ++i) {
      const Term& term = loop.terms[i];
      if (term.kind == Term::Kind::apply) {
        compute += c10::str("      const auto v", i, " = ", formulas_.call(loop, term), ";\n");
        continue;
      }
      if (term.kind == Term::Kind::number) {
        declare += c10::str("  const auto v", i, " = number<", device_type_name(term.dtype), ">(*(",
                            words(), "));\n");
      } else {
        declare += c10::str("  ", pack(), " in", i, "[Unroll];\n");
        load += c10::str("    in", i, "[u] = memory<const ", pack(), ">(", words(), ", at[u]);\n");
        compute += c10::str("      const auto v", i, " = in", i, "[u][e];\n");
      }
      ++operand;
    }
    for (const Store& each : loop.stores) {
      if (variant.reach.at(operand) != Reach::unused) {
        outputs += c10::str("    ", pack(), " out", operand, ";\n");
        compute += c10::str("      out", operand, ".at[e] = v", each.term, ";\n");
        std::string shift;
        if (each.shift) {
          shift = c10::str(", shift", operand);
          outputs += c10::str("    int64_t shift", operand, ";\n");
          compute += c10::str("      shift", operand, " = v", *each.shift, ";\n");
        }
        store += c10::str("    memory<", pack(), ">(", words(), ", at[u]", shift, ") = out",
                          operand, ";\n");
      }
      ++operand;
    }

    // clang-format off
    return c10::str(
        "using Index = ", variant.wide ? "uint64_t" : "uint32_t", ";\n"
        "template <int Width, int Unroll> void run(const uint64_t* word, Index first, Index end) {\n"
        "  if (first >= end) return;\n"
        "  const uint32_t zero = word[1] >> 63;\n"
        "  Position<Index, ", int{variant.rank}, "> at[Unroll];\n", declare,
        "#pragma unroll\n"
        "  for (int u = 0; u < Unroll; ++u) {\n"
        "    locate<Width>(at[u], word, first + u * threads < end ? first + u * threads : first);\n"
        "  }\n", preamble_,
        "  // Every load is issued before any is awaited, so one past the end repeats the first.\n"
        "#pragma unroll\n"
        "  for (int u = 0; u < Unroll; ++u) {\n", load,
        "  }\n"
        "#pragma unroll\n"
        "  for (int u = 0; u < Unroll; ++u) {\n"
        "    if (first + u * threads >= end) return;\n", outputs,
        "#pragma unroll\n"
        "    for (int e = 0; e < Width; ++e) {\n", compute,
        "    }\n", store,
        "  }\n"
        "}\n"
        "__forceinline__ void run_block(const uint64_t* word, Index block) {\n"
        "  constexpr int width = ", int{variant.width}, ", unroll = ", int{variant.unroll}, ";\n"
        "  run<width, unroll>(word, block * (threads * unroll) + threadIdx.x, word[0]);\n",
        variant.rank == 1 && variant.width > 1
            ? "  if (block == 0) run<1, 1>(word, word[0] * width + threadIdx.x, word[1]);\n" : "",
        "}\n");
    // clang-format on
  }

  /// Adds `count` loops with this code, each with `words` parameters.
  void add(const std::string& code, std::size_t count, std::size_t words) {
    kinds_.push_back({count, words});
    loops_ += c10::str("namespace loop", kinds_.size() - 1, " {\n", code, "}\n");
  }

  /// All that follows `with_support`. The kernel's parameter has the first block of each loop but
  /// the first, and then each loop's words.
  [[nodiscard]] std::string finish(std::string_view name) const {
    std::size_t count = 0;
    for (const Kind& kind : kinds_) count += kind.count;
    std::string dispatch;
    std::size_t loop = 0;
    std::size_t word = count - 1;
    for (std::size_t i = 0; i < kinds_.size(); ++i) {
      const auto [same, words] = kinds_[i];
      const std::string step = same > 1 ? c10::str(" + (loop - ", loop, ") * ", words) : "";
      dispatch += c10::str("  if (loop < ", loop + same, ") return reprise::loop", i,
                           "::run_block(p.word + ", word, step, ", block);\n");
      loop += same;
      word += same * words;
    }
    // clang-format off
    return c10::str(
        formulas_.definitions(), "#line 1 \"reprise\"\n"
        "namespace reprise {\n"
        "constexpr int threads = ", elementwise_threads, ";\n"
        "struct Parameters { uint64_t word[", word, "]; };\n", loops_,
        "}\n"
        "extern \"C\" __global__ void __launch_bounds__(reprise::threads) ", name,
        "(const __grid_constant__ reprise::Parameters p) {\n"
        "  uint32_t loop = 0, block = blockIdx.x;\n"
        "#pragma unroll\n"
        "  for (int i = 0; i < ", count - 1, "; ++i) {\n"
        "    if (blockIdx.x >= uint32_t(p.word[i])) loop = i + 1, block = blockIdx.x - p.word[i];\n"
        "  }\n", dispatch,
        "}\n");
    // clang-format on
  }

 private:
  struct Kind {
    std::size_t count;
    std::size_t words;
  };

  std::string_view preamble_;
  Formulas formulas_;
  std::vector<Kind> kinds_;
  std::string loops_;
};

/// What NVRTC is given for a kernel's own `source`, whose formulas may use `helpers` too.
inline std::string with_support(std::string_view source, std::string_view helpers = {}) {
  return c10::str("#line 1 \"reprise\"", formula_support, loop_support, helpers, source);
}

inline constexpr std::string_view fused_kernel_name = "reprise_fused";

struct FusedLaunch {
  /// A word that holds where a load or a store begins.
  struct Address {
    std::size_t word;
    Range range;
    std::size_t stored;  ///< Bytes.
  };

  /// Without addresses or numbers, and without sizes unless it has folds, so that like regions
  /// share it.
  std::string source;
  std::vector<std::uint64_t> words{};
  std::int64_t blocks = 0;
  std::vector<Address> addresses{};
  int threads = elementwise_threads;
  std::size_t shared_bytes = 0;
};

/// The elements for each thread. A small kernel ends sooner on many threads, and a large one
/// moves memory faster in packs, as long as its operands fit into registers.
inline std::int64_t share_of(std::int64_t elements, std::size_t operands) {
  const std::int64_t wanted = elements <= (1 << 16) ? 1 : elements <= (1 << 21) ? 4 : 16;
  return std::min<std::int64_t>(wanted, std::bit_floor(96 / operands));
}

struct PlannedLoop {
  std::string code;
  ElementwisePlan plan;
  std::vector<FusedLaunch::Address> addresses;
};

/// For one loop of a kernel that has `elements` in all.
inline PlannedLoop plan_loop(const Loop& loop, std::int64_t elements, KernelSource& source) {
  std::vector<PlannedOperand> operands;
  std::vector<FusedLaunch::Address> addresses;
  const auto add = [&](const View& view, bool stores) {
    addresses.push_back({parameter_words(loop.shape.size(), operands.size()),
                         range_of(loop.shape, view),
                         stores ? static_cast<std::size_t>(loop.elements() * view.item()) : 0});
    operands.push_back(
        {view.dtype, Reach::packed, view.address, {view.strides.begin(), view.strides.end()}});
  };
  for (const Term& term : loop.terms) {
    if (term.kind == Term::Kind::load) add(term.view, false);
    if (term.kind == Term::Kind::number) operands.push_back({term.dtype, Reach::number, term.bits});
  }
  const std::size_t inputs = operands.size();
  bool aligned = true;
  for (const Store& store : loop.stores) {
    add(store.view, true);
    aligned = aligned && store.view.step % 16 == 0;
  }
  ElementwisePlan plan = plan_elementwise(at::kFloat, loop.shape, operands, inputs,
                                          aligned ? share_of(elements, operands.size()) : 1);
  return {source.code_of(loop, plan.variant), std::move(plan), std::move(addresses)};
}

inline FusedLaunch plan_launch(const std::vector<Loop>& loops) {
  std::int64_t elements = 0;
  for (const Loop& loop : loops) elements += loop.elements();
  KernelSource source{early_start};
  std::vector<PlannedLoop> planned;
  for (const Loop& loop : loops) planned.push_back(plan_loop(loop, elements, source));
  std::ranges::stable_sort(planned, {}, &PlannedLoop::code);

  FusedLaunch launch{{}, std::vector<std::uint64_t>(loops.size() - 1)};
  for (std::size_t i = 0, first = 0; i < planned.size(); ++i) {
    const auto& [code, plan, addresses] = planned[i];
    if (i > 0) launch.words[i - 1] = static_cast<std::uint64_t>(launch.blocks);
    for (const auto& address : addresses)
      launch.addresses.emplace_back(address).word += launch.words.size();
    launch.words.insert(launch.words.end(), plan.words.begin(), plan.words.end());
    launch.blocks += plan.blocks;
    if (i + 1 < planned.size() && planned[i + 1].code == code) continue;
    source.add(code, i + 1 - first, plan.words.size());
    first = i + 1;
  }
  launch.source = source.finish(fused_kernel_name);
  return launch;
}

}  // namespace reprise::detail
