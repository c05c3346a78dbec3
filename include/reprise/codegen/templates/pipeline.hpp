#pragma once

// The kernel for products and convolutions on Hopper. Its warps have three roles:
//
// - The *producer* is one thread. It has the operands copied into a ring of slots in shared memory,
//   one step of the sum at a time. hopper.hpp has the means for that.
// - The *multipliers* are groups of four warps. Each group takes 64 rows of the tile through the
//   tensor cores (wgmma), straight from those slots, and stages its sums.
// - The *helpers* run the epilogue. If a block has several tiles, they do so while the multipliers
//   work on the next one. Otherwise the multipliers join them.
//
// Copies from the L2 cache bound most large products, and two things save some of them. A block may
// keep its weights for all its tiles. Two *paired* blocks with the same rows copy each step of
// those only once.
//
// Unless a cluster shares out the sum, its terms are added in their order, as cuBLAS and cuDNN do.

#include <string_view>

namespace reprise::detail {

inline constexpr std::string_view pipeline_template = R"kernel(
  namespace reprise {

  // The barriers with which the multipliers hand the sums of a block's `round`th tile to the
  // helpers, and get their room back.
  template <class L>
  struct Handover {
    static constexpr int barriers = 2 * L::stagings;

    Barrier staged() const { return Ring<L>{}.spare_barrier(round % L::stagings); }
    Barrier stored() const { return Ring<L>{}.spare_barrier(L::stagings + round % L::stagings); }
    uint32_t phase() const { return round / L::stagings; }

    Staging<L, L::cluster> staging(uint32_t rank) const {
      float* const first = reinterpret_cast<float*>(shared_bytes + L::staging_offset);
      return {first + round % L::stagings * (L::folds * Staging<L, L::cluster>::area), rank};
    }

    uint32_t round = 0;
  };

  // A pass `P` multiplies one left operand by `L::stack` right ones. These are the steps of its sum
  // that the block `rank` of a cluster takes.
  template <class L, class P>
  uint32_t first_step(uint32_t rank) {
    return P::steps * rank / L::cluster;
  }

  // Where the right operand of a step goes, if the left one goes into the present slot of `ring`.
  template <class L>
  uint32_t right_address(const Ring<L>& ring, uint32_t step) {
    return L::keeps_right ? ring.base + L::slots * L::slot_bytes + step * L::right_bytes
                          : ring.address() + L::left_bytes;
  }

  template <class L>
  __forceinline__ void produce(const uint64_t* word, uint32_t first_tile, uint32_t rank) {
    Ring<L> ring;
    const auto corner = [](uint32_t number) {
      Tile<L> tile{number};
      L::place_row(tile.at, tile.top);
      L::place_column(tile.at, tile.left);
      return tile.at;
    };

    // Weights fill the ring while the kernel before this one is still running.
    using First = typename L::Pass0;
    const uint32_t begin = first_step<L, First>(rank);
    const int early =
        First::has_constant_right ? min(first_step<L, First>(rank + 1) - begin, L::slots) : 0;
    typename L::At at = corner(first_tile);
    for (Ring<L> ahead; ahead.lap == 0 && int(ahead.slot) < early; ahead.advance()) {
      First::place_step(at, begin + ahead.slot);
      First::copy_right(word, at, right_address(ahead, ahead.slot),
                        ahead.claim(First::left_bytes + First::right_bytes));
    }
    await_inputs();

    for (uint32_t tile = first_tile; tile < L::tiles; tile += L::tiles_at_once) {
      at = corner(tile);
      L::each_pass([&](auto pass) {
        using P = decltype(pass);
#pragma unroll 1
        for (uint32_t step = first_step<L, P>(rank); step < first_step<L, P>(rank + 1); ++step) {
          P::place_step(at, step);
          if (L::keeps_right && tile != first_tile) {
            ring.claim(P::left_bytes);
          } else if (ring.lap > 0 || int(ring.slot) >= early) {
            P::copy_right(word, at, right_address(ring, step),
                          ring.claim(P::left_bytes + P::right_bytes));
          }
          if (!L::is_paired || (step + first_tile) % 2 == 0)
            P::copy_left(word, at, ring.address(), ring.filled());
          ring.advance();
        }
      });
    }

    // The other block's readers still arrive here, so this one must not end before they have.
    for (int slot = 0; slot < L::slots && L::is_paired; ++slot, ring.advance())
      ring.emptied().await(ring.lap - 1);
  }

  // An operand that is transposed has lines of 128 bytes, one for each term of a step.
  template <class L, bool Transposed>
  uint64_t slot_descriptor(uint32_t address, int instruction) {
    constexpr int line_bytes = Transposed ? 128 : L::line_bytes;
    return descriptor<line_bytes, Transposed, 64 * L::line_bytes>(address, instruction);
  }

  // A slot is given back only when the next step has been issued, so the tensor cores never wait.
  template <class L, class P, int Count>
  __forceinline__ void multiply(Ring<L>& ring, uint32_t group, uint32_t rank,
                                float (&sums)[Count]) {
    const uint32_t steps = first_step<L, P>(rank + 1) - first_step<L, P>(rank);
    Barrier previous{};
    const auto leave_previous = [&] {
      const uint32_t lane = threadIdx.x % 32;
      if (L::is_paired && lane < 2) previous.arrive_in(lane);
      if (!L::is_paired && lane == 0) previous.arrive();
    };
    // With plain zeros, the assembler gives each pass registers of its own.
#pragma unroll
    for (int i = 0; i < Count; ++i) asm volatile("mov.b32 %0, 0;" : "=f"(sums[i])::"memory");
#pragma unroll 1
    for (uint32_t step = 0; step < steps; ++step, ring.advance()) {
      const uint32_t left = ring.address() + group * 64 * L::line_bytes;
      const uint32_t right = right_address(ring, step);
      ring.filled().await(ring.lap);
      begin_wgmma();
#pragma unroll
      for (int i = 0; i < L::line_bytes / 32; ++i) {
        P::wgmma(sums, slot_descriptor<L, P::is_left_transposed>(left, i),
                 slot_descriptor<L, P::is_right_transposed>(right, i));
      }
      end_wgmma();
      await_wgmma<1>();
      if (step > 0) leave_previous();
      previous = ring.emptied();
    }
    await_wgmma<0>();
    leave_previous();
    pin<Count>(sums);
  }

  // Computes the sums of a tile, and puts them into `staging` once `await_room` has returned.
  template <class L, class AwaitRoom>
  __forceinline__ void multiply_tile(Ring<L>& ring, uint32_t warp,
                                     const Staging<L, L::cluster>& staging, AwaitRoom await_room) {
    float sums[L::stack * L::tile_columns / 2];
    L::each_pass([&](auto pass) {
      using P = decltype(pass);
      multiply<L, P>(ring, warp / 4, staging.rank, sums);
      if constexpr (P::number == 0) await_room();
#pragma unroll
      for (int column = 0; column < L::stack * L::tile_columns; column += 8) {
        const int fold = P::number * L::stack + column / L::tile_columns;
        staging.write(fold, 16 * warp, column % L::tile_columns, sums + column / 2);
      }
    });
  }

  template <class L>
  __forceinline__ void store_tile(Epilogue<L>& epilogue, const Staging<L, L::cluster>& staging) {
    epilogue.store([&](int n, const auto&, uint32_t line, uint32_t position) {
      return staging.template total<L::cluster>(n * L::cluster, line, position);
    });
  }

  template <class L>
  __forceinline__ void pipeline(const uint64_t* word, uint32_t block) {
    constexpr int multipliers = 4 * L::groups;
    const uint32_t warp = uniform_warp();
    const uint32_t rank = block % L::cluster, first_tile = block / L::cluster;
    const auto tile_in = [&](Handover<L> turn) { return first_tile + turn.round * L::tiles_at_once; };
    Ring<L> ring;
    ring.set_up(word, Handover<L>::barriers,
                [](uint32_t n) { return n < L::stagings ? multipliers : max(L::helpers, 1); });

    if (warp == multipliers + L::helpers) {
      if (threadIdx.x % 32 == 0) produce<L>(word, first_tile, rank);
    } else if constexpr (L::tiles_at_once == L::tiles) {
      const Staging<L, L::cluster> staging = Handover<L>{}.staging(rank);
      Epilogue<L> epilogue{word, Tile<L>{first_tile}, threadIdx.x, rank};
      epilogue.load_constants();
      await_inputs();
      epilogue.load_rest();
      epilogue.prefetch(L::batch);
      if (warp < multipliers) {
        multiply_tile<L>(ring, warp, staging, [] {
          // The staging may lie over the ring, which other warps could still be reading.
          if constexpr (L::staging_offset == 0) synchronize_warps<multipliers>();
        });
      }
      Cluster<L::cluster>::template synchronize<multipliers + L::helpers>();
      store_tile(epilogue, staging);
      Cluster<L::cluster>::await_readers();
    } else if (warp < multipliers) {
      for (Handover<L> turn; tile_in(turn) < L::tiles; ++turn.round) {
        multiply_tile<L>(ring, warp, turn.staging(0), [&] { turn.stored().await(turn.phase() - 1); });
        turn.staged().arrive_for_warp();
      }
    } else {
      await_inputs();
      for (Handover<L> turn; tile_in(turn) < L::tiles; ++turn.round) {
        const uint32_t helper = threadIdx.x - 32 * multipliers, next = tile_in({turn.round + 1});
        Epilogue<L> epilogue{word, Tile<L>{tile_in(turn)}, helper, 0};
        epilogue.load_constants();
        epilogue.load_rest();
        if (next < L::tiles) Epilogue<L>{word, Tile<L>{next}, helper, 0}.prefetch(0);
        turn.staged().await(turn.phase());
        store_tile(epilogue, turn.staging(0));
        turn.stored().arrive_for_warp();
      }
    }
  }

  }  // namespace reprise
)kernel";

}  // namespace reprise::detail
