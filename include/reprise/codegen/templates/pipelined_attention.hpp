#pragma once

// The kernel for attention with many queries on Hopper, in 16 bits. softmax.hpp describes the
// method.
//
// One thread has the queries copied, and then the keys and the values of each step into two slots
// of a ring. Each group of four warps takes 64 queries through the steps of its layer. The groups
// do not wait for each other, so the softmax of one runs beside the products of another.

#include <string_view>

namespace reprise::detail {

inline constexpr std::string_view pipelined_attention_template = R"kernel(
  namespace reprise {

  // In shared memory an operand is cut into *panels* of 64 features, each with lines of 128 bytes.
  template <class L>
  __forceinline__ void feed_attention(const uint64_t* word, const QueryTile<L>& tile,
                                      uint32_t rank) {
    constexpr int panel_bytes = 128 * L::warp_keys, query_panel_bytes = 128 * 16 * L::down;
    Ring<L> ring;
    typename L::At at = tile.row(0);
    const int keys_read = tile.keys_read();
    await_inputs();
    const Barrier queries = ring.spare_barrier(0);
    queries.arrive_and_expect(L::key_panels * query_panel_bytes);
#pragma unroll
    for (int p = 0; p < L::key_panels; ++p) {
      at.k[0] = 64 * p;
      L::copy_queries(word, at, ring.base + L::queries_offset + p * query_panel_bytes, queries);
    }
#pragma unroll 1
    for (at.k[1] = rank * L::warp_keys; at.k[1] < keys_read; at.k[1] += L::cluster * L::warp_keys) {
      const Barrier keys = ring.claim(L::key_panels * panel_bytes);
#pragma unroll
      for (int p = 0; p < L::key_panels; ++p) {
        at.k[0] = 64 * p;
        L::copy_keys(word, at, ring.address() + p * panel_bytes, keys);
      }
      ring.advance();
      const Barrier values = ring.claim(L::value_panels * panel_bytes);
#pragma unroll
      for (int p = 0; p < L::value_panels; ++p) {
        at.k[0] = tile.left + 64 * p;
        L::copy_values(word, at, ring.address() + p * panel_bytes, values);
      }
      ring.advance();
    }
  }

  template <class L>
  __forceinline__ void score_keys(float* scores, uint32_t queries, uint32_t keys) {
    begin_wgmma();
#pragma unroll
    for (int i = 0; i < ceil_div(L::features, 16); ++i) {
      const uint64_t left = descriptor<128>(queries + i / 4 * 128 * 16 * L::down, i % 4);
      const uint64_t right = descriptor<128>(keys + i / 4 * 128 * L::warp_keys, i % 4);
      i == 0 ? L::start_scores(scores, left, right) : L::add_scores(scores, left, right);
    }
    end_wgmma();
    await_wgmma<0>();
    pin<L::warp_keys / 2>(scores);
  }

  template <class L>
  __forceinline__ void mix_values(Softmax<L>& own, const typename Softmax<L>::Scores& weights,
                                  const Ring<L>& values) {
    constexpr int instructions = L::warp_keys / 16;
    uint32_t packed[instructions][4];
#pragma unroll
    for (int i = 0; i < instructions; ++i) own.pack(packed[i], weights, i);
#pragma unroll
    for (int i = 0; i < 4 * instructions; ++i) asm volatile("" : "+r"(packed[i / 4][i % 4]));
    pin<L::tile_columns / 2>(own.results[0]);
    values.filled().await(values.lap);
    begin_wgmma();
#pragma unroll
    for (int i = 0; i < instructions; ++i) {
      L::add_values(own.results[0], packed[i],
                    descriptor<128, true, 128 * L::warp_keys>(values.address(), i));
    }
    end_wgmma();
    await_wgmma<0>();
    pin<L::tile_columns / 2>(own.results[0]);
  }

  template <class L>
  __forceinline__ void pipelined_attention(const uint64_t* word, uint32_t block) {
    const uint32_t rank = block % L::cluster, warp = uniform_warp();
    const QueryTile<L> tile{block};
    Ring<L> ring;
    ring.set_up(word, 1, [](uint32_t) { return 1; });
    if (warp == L::warps) {
      if (threadIdx.x % 32 == 0) feed_attention<L>(word, tile, rank);
      return;
    }

    const uint32_t layer = warp / L::down, top = warp % L::down * 16, group_top = top / 64 * 64;
    const uint32_t queries = ring.base + L::queries_offset + 128 * group_top;
    const int keys_read = tile.keys_read(), read_by_group = tile.keys_read_from(group_top);
    Softmax<L> own{word, tile, top};
    await_inputs();
    ring.spare_barrier(0).await(0);
    ring.advance(2 * layer);
#pragma unroll 1
    for (int first = (layer * L::cluster + rank) * L::warp_keys; first < keys_read;
         first += L::layers * L::cluster * L::warp_keys) {
      Ring<L> values = ring;
      values.advance();
      const auto bias = own.load_bias(first);
      ring.filled().await(ring.lap);
      if (first < read_by_group) {
        typename Softmax<L>::Scores scores;
        score_keys<L>(scores[0], queries, ring.address());
        ring.emptied().arrive_for_warp();
        own.weigh(scores, bias, first);
        mix_values<L>(own, scores, values);
      } else {
        ring.emptied().arrive_for_warp();
        values.filled().await(values.lap);
      }
      values.emptied().arrive_for_warp();
      ring.advance(2 * L::layers);
    }
    own.finish(tile, layer, rank);
  }

  }  // namespace reprise
)kernel";

}  // namespace reprise::detail
