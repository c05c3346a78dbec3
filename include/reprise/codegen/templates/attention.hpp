#pragma once

// The kernel for attention in which each warp multiplies by itself. It serves few queries, floats,
// and cards other than Hopper. Heads that share their keys may be rows of one tile. softmax.hpp
// describes the method.

#include <string_view>

namespace reprise::detail {

inline constexpr std::string_view attention_template = R"kernel(
  namespace reprise {

  // Four matrices of 8 lines with 16 bytes each. Lane `l` gives the address of line `l`.
  template <bool Transposed = false>
  Run<uint32_t, 4> load_matrices(uint32_t line) {
    Run<uint32_t, 4> all;
#define REPRISE_MATRICES(form)                                                            \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(all.at[0]), "=r"(all.at[1]), "=r"(all.at[2]), "=r"(all.at[3])       \
                 : "r"(line))
    if constexpr (Transposed) REPRISE_MATRICES(".trans");
    if constexpr (!Transposed) REPRISE_MATRICES("");
    return all;
  }

  // Starts to copy `Lines` lines of `Bytes` each into shared memory, where they are `Bytes + 16`
  // apart. `source(line, element, exists)` gives the offset of 16 bytes from `base`. Those that do
  // not exist become zeros.
  template <class L, int Lines, int Bytes, class Source>
  __forceinline__ void copy_lines(uint32_t to, const char* base, Source source) {
    constexpr int chunks = Bytes / 16, chunk = 16 / sizeof(typename L::Element);
#pragma unroll
    for (int first = 0; first < Lines * chunks; first += L::threads) {
      constexpr bool keeps_place = L::threads % chunks == 0;
      const uint32_t flat = first + threadIdx.x;
      const uint32_t line = keeps_place ? first / chunks + threadIdx.x / chunks : flat / chunks;
      const uint32_t piece = (keeps_place ? threadIdx.x : flat) % chunks;
      if (first + L::threads > Lines * chunks && line >= Lines) break;
      bool exists;
      const int offset = source(line, piece * chunk, exists);
      asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(
                       to + line * (Bytes + 16) + piece * 16),
                   "l"(base + (exists ? offset : 0)), "r"(exists ? 16 : 0));
    }
  }

  // The two products of a warp with 16 queries.
  template <class L>
  class WarpAttention {
   public:
    using T = typename L::Element;
    using Own = Softmax<L>;
    static constexpr int key_pitch = L::key_bytes + 16, value_pitch = L::value_bytes + 16;

    explicit WarpAttention(uint32_t queries) {
      const uint32_t own = queries + lane() % 16 * key_pitch + lane() / 16 * 16;
#pragma unroll
      for (int d = 0; d < depth; ++d) queries_[d] = load_matrices(own + 32 * d);
    }

    __forceinline__ void score(typename Own::Scores& scores, uint32_t keys) const {
      const uint32_t own = keys + (lane() / 16 * 8 + lane() % 8) * key_pitch + lane() / 8 % 2 * 16;
      typename L::Total sums[Own::n][4] = {};
#pragma unroll
      for (int d = 0; d < depth; ++d) {
        const auto& query = queries_[d];
        const Factor a[4] = {factor(query[0]), factor(query[1]), factor(query[2]), factor(query[3])};
#pragma unroll
        for (int j = 0; j < Own::n; j += 2) {
          const auto two = load_matrices(own + 8 * j * key_pitch + 32 * d);
          mma<T>(sums[j], a, {factor(two[0]), factor(two[1])});
          mma<T>(sums[j + 1], a, {factor(two[2]), factor(two[3])});
        }
      }
#pragma unroll
      for (int i = 0; i < 4 * Own::n; ++i) scores[i / 4][i % 4] = sums[i / 4][i % 4];
    }

    // Adds the values by their `weights`. A lane's weights are the very operand that it has to
    // supply.
    static __forceinline__ void mix(Own& own, const typename Own::Scores& weights, uint32_t values) {
      if constexpr (same<T, float>) {
        // Here the instruction expects the keys in another order, which the values then follow.
        const char* const first = shared_bytes + (values - shared_address(shared_bytes)) +
                                  lane() % 4 * 2 * value_pitch + lane() / 4 * 4;
#pragma unroll
        for (int j = 0; j < Own::n; ++j) {
          const double a[4] = {weights[j][0], weights[j][2], weights[j][1], weights[j][3]};
#pragma unroll
          for (int c = 0; c < Own::wide; ++c) {
            const auto* value = reinterpret_cast<const float*>(first + 8 * j * value_pitch + 32 * c);
            mma<T>(own.results[c], a, {double(value[0]), double(value[value_pitch / 4])});
          }
        }
      } else {
        const uint32_t first = values + lane() % 16 * value_pitch + lane() / 16 * 16;
#pragma unroll
        for (int i = 0; i < Own::n / 2; ++i) {
          uint32_t a[4];
          Own::pack(a, weights, i);
#pragma unroll
          for (int c = 0; c < Own::wide; c += 2) {
            const auto two = load_matrices<true>(first + 16 * i * value_pitch + 16 * c);
            mma<T>(own.results[c], a, {two[0], two[1]});
            mma<T>(own.results[c + 1], a, {two[2], two[3]});
          }
        }
      }
    }

   private:
    using Factor = typename L::Factor;
    // The instructions along the features.
    static constexpr int depth = L::key_bytes / 32;

    static uint32_t lane() { return threadIdx.x % 32; }

    static Factor factor(uint32_t word) {
      if constexpr (same<T, float>) return __uint_as_float(word);
      return word;
    }

    Run<uint32_t, 4> queries_[depth];
  };

  template <class L>
  __forceinline__ void attention(const uint64_t* word, uint32_t block) {
    using Warp = WarpAttention<L>;
    using At = typename L::At;
    constexpr int step_keys = L::layers * L::warp_keys;
    if constexpr (L::pushes) Cluster<L::cluster>::announce();
    const uint32_t rank = block % L::cluster, warp = threadIdx.x / 32;
    const uint32_t layer = warp / L::down, top = warp % L::down * 16;
    const QueryTile<L> tile{block};
    const int keys_read = tile.keys_read();

    // The block takes every `L::cluster`th step, one in each turn.
    const auto first_key = [&](int turn) { return int(turn * L::cluster + rank) * step_keys; };
    const uint32_t queries = shared_address(shared_bytes);
    const auto keys = [&](int turn) {
      return queries + 16 * L::down * Warp::key_pitch +
             turn % L::slots * step_keys * (Warp::key_pitch + Warp::value_pitch);
    };
    const auto values = [&](int turn) { return keys(turn) + step_keys * Warp::key_pitch; };

    const auto query_offset = [&](int row, int feature, bool& exists) {
      At at = tile.row(row);
      at.k[0] = feature;
      exists = tile.top + row < L::rows && feature < L::features;
      return L::Query::offset(at);
    };
    const auto key_offset = [&](int key, int feature, bool& exists) {
      At at = tile.at;
      at.k[0] = feature, at.k[1] = key;
      exists = key < L::keys && feature < L::features;
      return L::Key::offset(at);
    };
    const auto value_offset = [&](int key, int column, bool& exists) {
      At at = tile.at;
      L::place_column(at, tile.left + column);
      at.k[1] = key;
      exists = key < L::keys && tile.left + column < L::columns;
      return L::Value::offset(at);
    };
    const auto copy_turn = [&](int turn) {
      if (const int first = first_key(turn); first < keys_read) {
        copy_lines<L, step_keys, L::key_bytes>(
            keys(turn), L::Key::base(word),
            [&](int line, int at, bool& exists) { return key_offset(first + line, at, exists); });
        copy_lines<L, step_keys, L::value_bytes>(
            values(turn), L::Value::base(word),
            [&](int line, int at, bool& exists) { return value_offset(first + line, at, exists); });
      }
      asm volatile("cp.async.commit_group;" ::: "memory");
    };
    const auto await_turn = [] {
      asm volatile("cp.async.wait_group %0;" ::"n"(L::ahead - 1) : "memory");
      __syncthreads();
    };

    // A cache of keys has to come from far. So it is fetched while the kernel before this one runs.
    for (int own = threadIdx.x; own < L::prefetched_keys; own += L::threads) {
      const int key = first_key(own / step_keys) + own % step_keys;
      bool exists;
#pragma unroll
      for (int first = 0; first < L::features; first += 64 / sizeof(typename L::Element)) {
        const int key_place = key_offset(key, first, exists);
        prefetch(L::Key::base(word) + key_place, exists);
        const int value_place = value_offset(key, first, exists);
        prefetch(L::Value::base(word) + value_place, exists);
      }
    }
    Softmax<L> own{word, tile, top};
    const int read_by_warp = tile.keys_read_from(top);
    await_inputs();

    copy_lines<L, 16 * L::down, L::key_bytes>(queries, L::Query::base(word), query_offset);
#pragma unroll 1
    for (int turn = 0; turn < L::ahead; ++turn) copy_turn(turn);
    auto bias = own.load_bias(first_key(0) + layer * L::warp_keys);
    await_turn();
    const Warp products{queries + top * Warp::key_pitch};
#pragma unroll 1
    for (int turn = 0; turn < L::turns && first_key(turn) < keys_read; ++turn) {
      if (turn > 0) await_turn();
      if constexpr (L::turns > 1) copy_turn(turn + L::ahead);
      const int first = first_key(turn) + layer * L::warp_keys;
      if (first >= read_by_warp) continue;
      typename Softmax<L>::Scores scores;
      products.score(scores, keys(turn) + layer * L::warp_keys * Warp::key_pitch);
      own.weigh(scores, bias, first);
      if constexpr (L::turns > 1) bias = own.load_bias(first_key(turn + 1) + layer * L::warp_keys);
      products.mix(own, scores, values(turn) + layer * L::warp_keys * Warp::value_pitch);
    }
    own.finish(tile, layer, rank);
  }

  }  // namespace reprise
)kernel";

}  // namespace reprise::detail
