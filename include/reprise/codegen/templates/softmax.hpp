#pragma once

// What the two kernels for attention share.
//
// A block takes a tile of queries, which are its rows. The keys and values pass through shared
// memory in steps, so there may be any number of them. Each warp keeps the highest score that it
// has seen, and scales its results down when that rises (an online softmax).
//
// Where there are too few queries to fill the card, the keys are shared out too: among the *layers*
// of warps in a block, and among the blocks of a cluster. The epilogue weighs their results against
// each other.

#include <string_view>

namespace reprise::detail {

inline constexpr std::string_view softmax_template = R"kernel(
  namespace reprise {

  // The queries of a block, and the steps of keys that they need.
  template <class L>
  struct QueryTile : Tile<L> {
    // Under a causal mask the last queries have the most keys, so they start first.
    explicit QueryTile(uint32_t block) : Tile<L>(L::tiles - 1 - block / L::cluster) {}

    // Rows beyond the matrix repeat its last one.
    typename L::At row(uint32_t number) const {
      typename L::At place = this->at;
      L::place_row(place, min(this->top + number, L::rows - 1u));
      return place;
    }

    int keys_read_from(uint32_t first_row) const {
      return this->top + first_row < L::rows ? L::keys_read(row(first_row)) : 0;
    }
    int keys_read() const { return L::keys_read(row(L::tile_rows - 1)); }
  };

  // One warp's state for 16 queries. A lane has two of those rows, and two of every eight keys or
  // columns, as the tensor cores lay them out.
  template <class L>
  class Softmax {
   public:
    using T = typename L::Element;
    // The tiles of 8 keys in a step, and of 8 columns.
    static constexpr int n = L::warp_keys / 8, wide = L::tile_columns / 8;
    using Scores = float[n][4];

    struct Bias {
      using Element = typename L::Bias::Element;
      static constexpr int rows = L::has_bias_for_each_row ? 2 : 1;
      Words<Element, 2> pairs[rows][n];
    };

    Softmax(const uint64_t* word, const QueryTile<L>& tile, uint32_t top)
        : word_(word),
          top_(top),
          rows_{tile.row(top + threadIdx.x % 32 / 4), tile.row(top + 8 + threadIdx.x % 32 / 4)},
          seen_by_all_(L::keys_seen(tile.row(top))) {}

    // For the step that begins at `first_key`.
    Bias load_bias(int first_key) const {
      Bias bias;
#pragma unroll
      for (int i = 0; i < Bias::rows * n * L::has_bias; ++i) {
        const typename L::At at = element_at(i / n, first_key, i % n * 2);
        bias.pairs[i / n][i % n] = words<typename Bias::Element, 2, L::Bias::step>(
            L::Bias::base(word_) + L::Bias::offset(at), at.k[1] < L::keys, L::keys - at.k[1]);
      }
      return bias;
    }

    // Turns the scores of that step into weights, and scales the results so far to suit those.
    __forceinline__ void weigh(Scores& scores, const Bias& bias, int first_key) {
      const auto for_scores = [&](auto change) {
#pragma unroll
        for (int i = 0; i < 4 * n; ++i) change(scores[i / 4][i % 4], i / 2 % 2, i / 4 * 2 + i % 2);
      };
      if constexpr (L::has_bias) {
        for_scores([&](float& x, int row, int key) {
          const auto added =
              element<typename Bias::Element>(bias.pairs[row % Bias::rows][key / 2], key % 2);
          x = fma(x, L::scale(word_), widen(added));
        });
      }
      if (first_key + L::warp_keys > seen_by_all_) {
        const int own = first_key + threadIdx.x % 4 * 2;
        const int seen[2] = {L::keys_seen(rows_[0]) - own, L::keys_seen(rows_[1]) - own};
        for_scores([&](float& x, int row, int key) {
          if (key / 2 * 8 + key % 2 >= seen[row]) x = -INFINITY;
        });
      }

      // Two chains for each row hide the latency of an instruction.
      float top[2][2] = {{highest_[0], highest_[0]}, {highest_[1], highest_[1]}}, level[2];
      for_scores(
          [&](float& x, int row, int key) { top[row][key % 2] = fmaxf(top[row][key % 2], x); });
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        float highest = fmaxf(top[row][0], top[row][1]);
        highest = fmaxf(highest, __shfl_xor_sync(~0u, highest, 1));
        highest = fmaxf(highest, __shfl_xor_sync(~0u, highest, 2));
        level[row] = level_for(highest);
        const float decay = weight(highest_[row], level[row]);
        highest_[row] = highest;
        total_[row] *= decay;
#pragma unroll
        for (int c = 0; c < 2 * wide; ++c) results[c / 2][2 * row + c % 2] *= decay;
      }
      for_scores([&](float& x, int row, int) { total_[row] += x = weight(x, level[row]); });
    }

    // The weights of the keys 16 `i` and on, as the left operand of an instruction for 16-bit
    // numbers.
    static void pack(uint32_t (&operand)[4], const Scores& weights, int i) {
#pragma unroll
      for (int p = 0; p < 4; ++p) {
        const float* const pair = weights[2 * i + p / 2] + p % 2 * 2;
        if constexpr (same<T, Half>)
          asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(operand[p]) : "f"(pair[1]), "f"(pair[0]));
        if constexpr (same<T, BFloat16>)
          asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(operand[p]) : "f"(pair[1]), "f"(pair[0]));
      }
    }

    // All `L::warps` warps of the block end with this. Each stages its results, and at the end of
    // each line the highest score and the total weight of that row.
    __forceinline__ void finish(const Tile<L>& tile, uint32_t layer, uint32_t rank) {
      using Blocks = Cluster<L::cluster>;
      using Scale = Run<float, 2>;
      constexpr int sources = L::layers * L::cluster;
      const Staging<L, L::cluster, L::pushes> staging{
          reinterpret_cast<float*>(shared_bytes + L::staging_offset), rank};
      Epilogue<L> epilogue{word_, tile, threadIdx.x, rank};
      epilogue.load_constants();
      epilogue.load_rest();
      // Unless it is pushed, the staging lies over keys that other warps could still be reading.
      L::pushes ? Blocks::await_others() : synchronize_warps<L::warps>();
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        float total = total_[row] + __shfl_xor_sync(~0u, total_[row], 1);
        total += __shfl_xor_sync(~0u, total, 2);
        const uint32_t line = top_ + 8 * row + threadIdx.x % 32 / 4;
        if (threadIdx.x % 4 == 0 && line < L::tile_rows)
          put<0>(staging.line_to_write(layer, line) + L::pitch - 2, Scale{highest_[row], total});
      }
#pragma unroll
      for (int c = 0; c < wide; ++c) staging.write(layer, top_, 8 * c, results[c]);
      Blocks::template synchronize<L::warps>();

      epilogue.store([&](int, const auto&, uint32_t line, uint32_t position) {
        Scale scales[sources];
        float highest = -INFINITY, total = 0;
#pragma unroll
        for (int s = 0; s < sources; ++s) {
          scales[s] = *reinterpret_cast<const Scale*>(staging.line_to_read(s, line) + L::pitch - 2);
          highest = fmaxf(highest, scales[s][0]);
        }
        Run<float, L::width> sums{};
#pragma unroll
        for (int s = 0; s < sources; ++s) {
          const float share = sources == 1 ? 1 : weight(scales[s][0], level_for(highest));
          const auto run = staging.read(s, line, position);
          total += share * scales[s][1];
#pragma unroll
          for (int e = 0; e < L::width; ++e) sums.at[e] += share * run[e];
        }
        const float inverse = total == 0 ? 0 : sizeof(T) == 2 ? __fdividef(1, total) : 1 / total;
#pragma unroll
        for (int e = 0; e < L::width; ++e) sums.at[e] *= inverse;
        return sums;
      });
      if constexpr (!L::pushes) Blocks::await_readers();
    }

    typename L::Total results[wide][4] = {};

   private:
    // This lane's `key`th key of a step, in its `row`th row.
    typename L::At element_at(int row, int first_key, int key) const {
      typename L::At at = rows_[row];
      at.k[1] = first_key + threadIdx.x % 4 * 2 + key / 2 * 8 + key % 2;
      return at;
    }

    // Scores are taken relative to this. A row that has seen no key then gets weights of zero.
    static float level_for(float highest) { return highest == -INFINITY ? 0 : highest; }

    // Without a bias, the scores are scaled only here.
    float weight(float score, float level) const {
      constexpr float log2_e = 1.4426950408889634f;
      float power = (score - level) * (L::has_bias ? log2_e : L::scale(word_) * log2_e);
      asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(power));
      return power;
    }

    const uint64_t* word_;
    uint32_t top_;
    typename L::At rows_[2];
    int seen_by_all_;
    float highest_[2] = {-INFINITY, -INFINITY};
    // This lane's part of the sum of the weights.
    float total_[2] = {};
  };

  }  // namespace reprise
)kernel";

}  // namespace reprise::detail
