#pragma once

// Dropout with the mask that libtorch's kernel would draw. That kernel gives each thread a stream
// of the Philox generator, and a run of neighbouring elements in each turn. So the number for an
// element follows from its position, and from the seed and offset that a graph keeps on the device.

#include <ATen/TensorOperators.h>
#include <ATen/ops/_fused_dropout.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

#include "reprise/program/reduction.hpp"

namespace reprise::detail {

/// Where the numbers of a captured operator come from.
struct DrawSource {
  const std::int64_t* seed;
  const std::int64_t* offset;
  /// How far the operators before it have moved the offset.
  std::uint64_t position;
  /// The most threads that libtorch's kernel has on this card.
  std::int64_t threads;
  /// Makes a generator that nothing else draws from.
  std::function<at::Generator()> new_generator;
};

/// Gives a call of `native_dropout` its `source` as further arguments. Running the call again then
/// draws from those, and leaves the user's generators alone.
[[gnu::cold]] inline void add_draw_source(Call& call, const DrawSource& source) {
  for (const auto& [name, number] : {std::pair{"seed", source.seed}, {"offset", source.offset}})
    call.arguments.push_back({name, {}, {{number, address_of(number), at::kLong}}});
  call.arguments.push_back({"position", static_cast<std::int64_t>(source.position)});
  call.arguments.push_back({"threads", source.threads});
  call.run = [source,
              dtype = call.arguments[0].tensors.at(0).dtype](std::vector<c10::IValue>& stack) {
    const at::Tensor input = stack[0].toTensor();
    const double kept = 1 - stack[1].toDouble();
    const auto number = [&](std::size_t i) {
      return static_cast<std::uint64_t>(stack[i].toTensor().item<std::int64_t>());
    };
    at::Generator generator = source.new_generator();
    generator.set_current_seed(number(3));
    generator.set_offset((number(4) + source.position) / 4 * 4);
    // A check in float64 has to have the same mask, which depends on the dtype.
    const auto [out, mask] = at::_fused_dropout(input.to(dtype), kept, generator);
    stack = {input.scalar_type() == dtype ? out : input * mask / kept, mask};
  };
}

/// A run has 16 bytes if the size allows it. With `way` 1 it has four elements, as it had in
/// earlier releases of libtorch.
inline Statements dropout_statements(const Call& call, std::size_t way) {
  const Strided* seed = tensor_named(call, "seed");
  const Strided& in = *tensor_named(call, "input");
  const Strided& captured = *tensor_named(call.as_captured(), "input");
  const std::int64_t elements = c10::multiply_integers(in.sizes);
  const auto item = static_cast<std::int64_t>(c10::elementSize(in.dtype));
  const bool is_dense = captured.strides == call.as_captured().results[0].tensors[0].strides;
  if (seed == nullptr || item > 4 || !is_dense || elements % 4 != 0 || elements > INT32_MAX ||
      captured.address % 16 != 0)
    return {};

  Statement statement{call.results[0].tensors[0]};
  const auto kept = static_cast<float>(1 - call.find("p")->host.toDouble());
  const std::int64_t run = way == 0 && item == 2 && elements % 8 == 0 ? 8 : 4;
  const std::uint32_t bits =
      statement.apply(c10::str("drawn<", run, ", ", call.find("threads")->host.toInt(),
                               ">(a0, seed, offset, position)"),
                      at::kLong,
                      {{"element", statement.position_in(captured)},
                       {"seed", statement.load(*seed)},
                       {"offset", statement.load(*tensor_named(call, "offset"))},
                       {"position", statement.operand(*call.find("position"), at::kLong)}});
  const std::uint32_t mask =
      statement.apply("float(uint32_t(a0)) * 0x1p-32f + 0x1p-33f < kept", at::kFloat,
                      {{"bits", bits}, {"kept", statement.number(kept, at::kFloat)}});
  const std::uint32_t out = statement.apply("x * mask * scale", in.dtype,
                                            {{"x", statement.load(in)},
                                             {"mask", mask},
                                             {"scale", statement.number(1.0 / kept, at::kFloat)}});
  statement.store_also(call.results[1].tensors.at(0), mask);
  Statements statements;
  statement.store(out, statements);
  return statements;
}

}  // namespace reprise::detail
