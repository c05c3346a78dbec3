// The copy kernel's own source, run thread by thread on the CPU.

#include "reprise/replay/copy_table.hpp"

#include <cstring>
#include <vector>

#include "support/layouts.hpp"
#include "support/test.hpp"

#if REPRISE_HAS_CUDA
#include "reprise/replay/staging.hpp"
#endif

namespace copy_table_test {

using namespace reprise::detail;

void launch(CopyTable& table) {
  const auto words = table.finish();
  REQUIRE_LE(words.size(), copy_kernel::capacities.at(table.size_class()));
  for (unsigned block = 0; block < table.blocks(); ++block) {
    for (unsigned thread = 0; thread < copy_kernel::threads; ++thread) {
      copy_kernel::run(words.data(), block, table.blocks(), thread);
    }
  }
}

void add(CopyTable& table, const at::Tensor& to, const at::Tensor& from,
         const std::optional<c10::Scalar>& pad = {}) {
  const std::size_t room = table.room();
  table.add(to, from, pad ? &*pad : nullptr);
  REQUIRE_LE(room - table.room(), CopyTable::worst_case(static_cast<std::size_t>(to.dim())));
}

TEST_CASE("the copy kernel equals copy_ over thousands of layouts and touches nothing else") {
  CopyTable table{CopyTable::max_room};
  unsigned seed = 0;
  for (unsigned round = 0; round < 300; ++round) {
    std::vector<test::RandomCopy> copies;
    table.clear();
    for (unsigned item = 0; item <= round % 24; ++item) {
      const test::RandomCopy& copy = copies.emplace_back(seed++);
      add(table, copy.to.in(copy.target), copy.from.in(copy.source), copy.pad);
    }
    launch(table);
    for (std::size_t item = 0; item < copies.size(); ++item) {
      INFO("seed ", seed - copies.size() + item);
      REQUIRE(at::equal(copies[item].target, copies[item].expected));
    }
  }
}

TEST_CASE("the copy kernel copies and pads tensors that are off their elements' alignment") {
  CopyTable table{CopyTable::max_room};
  for (unsigned seed = 0; seed < 1000; ++seed) {
    const test::RandomCopy copy{seed};
    const std::int64_t to_skew = seed % 16;
    const std::int64_t from_skew = seed / 16 % 16;
    const at::Tensor target = copy.target.roll(to_skew);
    const at::Tensor source = copy.source.roll(from_skew);
    table.clear();
    add(table, copy.to.in(target, to_skew), copy.from.in(source, from_skew), copy.pad);
    launch(table);
    INFO("seed ", seed);
    REQUIRE(at::equal(target.roll(-to_skew), copy.expected));
  }
}

TEST_CASE("the blocks of a very large copy loop over it") {
  const at::Tensor from = at::randint(256, {(17 << 20) + 1}, at::kByte).slice(0, 1);
  for (const at::Tensor& source : {from, from.slice(0, 0, 9 << 20, 2)}) {
    const at::Tensor to = at::zeros(source.sizes(), at::kByte);
    CopyTable table{CopyTable::worst_case(1)};
    add(table, to, source);
    CHECK_EQ(table.blocks(), 16384);
    launch(table);
    CHECK(at::equal(to, source));
  }
}

TEST_CASE("dense copies stay flat and 16 bytes wide when channels-last or padded in dimension 0") {
  const auto widths = [](const at::Tensor& to, const at::Tensor& from) {
    CopyTable table{CopyTable::worst_case(4)};
    add(table, to, from);
    const auto words = table.finish();
    CHECK_EQ(words.size(), 1 + (words[0] * copy_kernel::entry_words));
    std::vector<CopyTable::Word> found;
    for (std::size_t last = 4; last < words.size(); last += copy_kernel::entry_words) {
      found.push_back((words[last] >> copy_kernel::width_shift) % 32);
    }
    return found;
  };
  const auto images = [](std::int64_t batch) {
    return at::empty({batch, 3, 5, 7}, at::kFloat, at::MemoryFormat::ChannelsLast);
  };
  CHECK(widths(images(4), images(4)) == std::vector<CopyTable::Word>{16});
  CHECK(widths(images(4), images(8)) == std::vector<CopyTable::Word>{16});
  CHECK(widths(images(4), images(1)) == std::vector<CopyTable::Word>{16, 16});
  CHECK(widths(at::empty({8, 3}), at::empty({5, 3})) == std::vector<CopyTable::Word>{16, 16});
}

TEST_CASE("numbers and rows of a pattern are written at any address") {
  alignas(16) std::array<unsigned char, 256> got{};
  const std::uint64_t bits = 0x8877665544332211;
  CopyTable table{CopyTable::worst_case(1)};
  for (std::size_t start = 0; start < 16; ++start) {
    for (const std::size_t bytes : {1U, 2U, 4U, 8U}) {
      for (const std::size_t rows : {0U, 1U, 3U}) {
        for (const std::size_t pitch : {5 * bytes, std::size_t{48}}) {
          std::array<unsigned char, 256> expected{};
          got = expected;
          table.clear();
          table.add_number(&got.at(200 + start), bits, bytes);
          std::memcpy(&expected.at(200 + start), &bits, bytes);
          table.add_rows(&got.at(start), Pattern{&bits, bytes}, 5 * bytes, rows, pitch);
          for (std::size_t i = 0; i < 5 * rows; ++i) {
            std::memcpy(&expected.at(start + (i / 5 * pitch) + (i % 5 * bytes)), &bits, bytes);
          }
          launch(table);
          REQUIRE(got == expected);
        }
      }
    }
  }
}

TEST_CASE("a copy table refuses what bytes cannot copy and what it has no room for") {
  CopyTable table{CopyTable::worst_case(1)};
  const auto adding = [&](const at::Tensor& to, const at::Tensor& from, const c10::Scalar& pad) {
    return attempt(reprise::Errc::invalid_argument, "adding", [&] { table.add(to, from, &pad); });
  };
  const at::Tensor z = at::zeros({4}, at::kComplexFloat);
  CHECK_ERROR(adding(z, z.conj(), 0), invalid_argument, "conjugated");
  CHECK_ERROR(adding(at::zeros({4}, at::kChar), at::zeros({2}, at::kChar), 1000), invalid_argument,
              "overflow");
  while (table.room() >= CopyTable::worst_case(0)) table.add(z, z, nullptr);
  CHECK_ERROR(adding(z, z, 0), limit_exceeded, "more to copy");
}

#if REPRISE_HAS_CUDA
TEST_CASE("plain copies have the kernel's effect") {
  for (unsigned seed = 0; seed < 1000; ++seed) {
    const test::RandomCopy copy{seed};
    const at::Tensor to = copy.to.in(copy.target);
    const at::Tensor from = copy.from.in(copy.source);
    copy_plainly({&to, &from, copy.pad ? &*copy.pad : nullptr});
    INFO("seed ", seed);
    REQUIRE(at::equal(copy.target, copy.expected));
  }
}

TEST_CASE("plain copies write inference tensors and leave no trace in autograd") {
  const at::Tensor from = at::ones({2}).requires_grad_();
  const at::Tensor inference = [] {
    const c10::InferenceMode mode;
    return at::ones({3});
  }();
  for (const at::Tensor& to : {inference, at::ones({3}), at::ones({3}).requires_grad_()}) {
    const auto version = [&] { return to.is_inference() ? 0 : to._version(); };
    const std::int64_t before = version();
    copy_plainly({&to, &from});
    CHECK(at::equal(to, at::tensor({1.F, 1.F, 0.F})));
    CHECK(to.is_leaf());
    CHECK_EQ(version(), before);
  }
}

TEST_CASE("NVRTC compiles the copy kernel in every capacity") {
  const CompiledSource compiled = compile_source(copy_kernel::source(), copy_kernel::names(), 90);
  CHECK_FALSE(compiled.image.empty());
  for (std::size_t i = 0; i < copy_kernel::capacities.size(); ++i) {
    CHECK_NE(compiled.symbols.at(i).find(std::to_string(copy_kernel::capacities.at(i))),
             std::string::npos);
  }
}
#endif

}  // namespace copy_table_test
