#pragma once

// How every kernel with tensor cores ends. Its warps put their sums for one tile into shared
// memory. All threads then take runs of those sums, apply the operators that follow, and store.
//
// A *line* is a row of the tile, or a column if the results are stored `L::by_rows`. Either way,
// the elements of a line are neighbours in the results. Block `r` of a cluster gets the lines `r`,
// `r + size` and so on.

#include <string_view>

namespace reprise::detail {

inline constexpr std::string_view epilogue_template = R"kernel(
  namespace reprise {

  // Shared memory for the sums of a tile, which come in several *parts* from each of `ClusterSize`
  // blocks. A block either keeps its parts for the others to fetch, or it `Pushes` each line to the
  // block that gets it. That saves a barrier, but is slow for more than a few lines.
  template <class L, int ClusterSize = 1, bool Pushes = false>
  struct Staging {
    using S = typename L::Sum;
    using Blocks = Cluster<ClusterSize>;
    static constexpr int own_lines = ceil_div(L::lines, L::cluster) * (L::cluster / ClusterSize);
    // The elements that each part takes in each block.
    static constexpr int area = own_lines * ClusterSize * L::pitch;

    S* room;
    uint32_t rank = 0;

    S* line_to_write(int part, uint32_t line) const {
      if constexpr (!Pushes) return room + part * area + line * L::pitch;
      return Blocks::in_block(room, line % ClusterSize) + part * area +
             (rank * own_lines + line / ClusterSize) * L::pitch;
    }

    // `source` counts the parts of all blocks, and `line` the lines that this block gets.
    const S* line_to_read(int source, uint32_t line) const {
      const int part = source / ClusterSize, block = source % ClusterSize;
      if constexpr (Pushes) return room + part * area + (block * own_lines + line) * L::pitch;
      return Blocks::in_block(room, block) + part * area + (line * ClusterSize + rank) * L::pitch;
    }

    // Runs of eight are split in two halves, so that neighbouring threads read different banks.
    static uint32_t offset(uint32_t position) {
      if constexpr (L::width < 8) return position;
      return position / 8 * 4 + position % 4 + position / 4 % 2 * L::second_half;
    }

    // Writes the 16 x 8 sums of one warp, of which `sums` are this lane's four.
    template <class Total>
    void write(int part, uint32_t top, uint32_t left, const Total* sums) const {
      const uint32_t own = threadIdx.x % 4 * 2;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32_t row = top + threadIdx.x % 32 / 4 + 8 * half;
        const Run<S, 2> pair{S(sums[2 * half]), S(sums[2 * half + 1])};
        if (L::has_spare_rows && row >= L::tile_rows) continue;
        if constexpr (L::by_rows) {
          line_to_write(part, left + own)[offset(row)] = pair[0];
          line_to_write(part, left + own + 1)[offset(row)] = pair[1];
        } else {
          put<0>(line_to_write(part, row) + offset(own) + offset(left), pair);
        }
      }
    }

    template <int W = L::width>
    Run<S, W> read(int source, uint32_t line, uint32_t position) const {
      constexpr int piece = W < 4 ? W : 4;
      Run<S, W> run;
#pragma unroll
      for (int e = 0; e < W; e += piece) {
        const S* first = line_to_read(source, line) + offset(position) + offset(e);
        const auto some = *reinterpret_cast<const Run<S, piece>*>(first);
#pragma unroll
        for (int i = 0; i < piece; ++i) run.at[e + i] = some.at[i];
      }
      return run;
    }

    // The sum of `Count` sources from `first` on, as a tree.
    template <int Count, int W = L::width>
    Run<S, W> total(int first, uint32_t line, uint32_t position) const {
      if constexpr (Count == 1) {
        return read<W>(first, line, position);
      } else {
        Run<S, W> sum = total<Count / 2, W>(first, line, position);
        const Run<S, W> rest = total<Count - Count / 2, W>(first + Count / 2, line, position);
#pragma unroll
        for (int e = 0; e < W; ++e) sum.at[e] += rest.at[e];
        return sum;
      }
    }
  };

  // Where a tile lies. Tiles that share their rows come one after another.
  template <class L>
  struct Tile {
    static constexpr int down = ceil_div(L::rows, L::tile_rows);
    static constexpr int across = ceil_div(L::columns, L::tile_columns);

    explicit Tile(uint32_t number)
        : top(number / across % down * L::tile_rows), left(number % across * L::tile_columns) {
      L::place_batch(at, number / (across * down));
    }

    uint32_t top;
    uint32_t left;
    typename L::At at{};
  };

  // One thread's share of the stores of a tile. Make it and call its loads before the sums are
  // ready, so that they take no time of their own.
  template <class L>
  class Epilogue {
   public:
    Epilogue(const uint64_t* word, const Tile<L>& tile, uint32_t thread, uint32_t rank)
        : word_(word), tile_(tile), thread_(thread), rank_(rank) {}

    void load_constants() {
      for_first([&](auto& loads, const Spot& spot) {
        loads.load_constants(word_, spot.at, spot.ok, spot.ok);
      });
    }
    void load_rest() {
      for_first([&](auto& loads, const Spot& spot) {
        loads.load_rest(word_, spot.at, spot.ok, spot.ok);
      });
    }

    // Has the loads from the round `first` on fetched into the L2 cache, if they come from far.
    void prefetch(uint32_t first) const {
#pragma unroll 2
      for (uint32_t round = first; round < L::rounds && L::prefetches; ++round) {
        const Spot spot = spot_of(round);
        L::prefetch(word_, spot.at, spot.ok);
      }
    }

    // `sums(n, at, line, position)` gives a run of the results of the fold `n`.
    template <class Sums>
    __forceinline__ void store(Sums sums) {
      typename L::Prepared prepared;
      every_line_.load_indexed(word_, spot_of(0).at, spot_of(0).ok);
      prepared.prepare(word_, Nothing{}, every_line_);
#pragma unroll 1
      for (uint32_t first = 0; first < L::rounds; first += L::batch) {
#pragma unroll
        for (int u = 0; u < L::batch; ++u)
          loads_[u].load_indexed(word_, spot_of(first + u).at, spot_of(first + u).ok);
#pragma unroll
        for (int u = 0; u < L::batch; ++u) {
          if (const Spot spot = spot_of(first + u); spot.ok) {
            Run<typename L::Sum, L::width> folds[L::folds];
#pragma unroll
            for (int n = 0; n < L::folds; ++n) folds[n] = sums(n, spot.at, spot.line, spot.position);
            L::store(word_, spot.at, folds, prepared, loads_[u]);
          }
          if constexpr (L::rounds > L::batch) {
            const Spot next = spot_of(first + u + L::batch);
            load_all(loads_[u], word_, next.at, next.ok, next.ok);
          }
        }
      }
    }

   private:
    struct Spot {
      typename L::At at;
      uint32_t line;
      uint32_t position;
      bool ok;
    };

    // If `L::workers` is a multiple of the runs in a line, a thread keeps its position in all
    // rounds.
    Spot spot_of(uint32_t round) const {
      constexpr uint32_t runs = L::length / L::width, rest = L::workers % runs;
      const uint32_t flat = thread_ + round * rest;
      Spot spot{tile_.at, flat / runs + round * (L::workers / runs), flat % runs * L::width};
      const uint32_t line = spot.line * L::cluster + rank_;
      const uint32_t row = tile_.top + (L::by_rows ? spot.position : line);
      const uint32_t column = tile_.left + (L::by_rows ? line : spot.position);
      L::place_row(spot.at, row);
      L::place_column(spot.at, column);
      spot.ok = thread_ < L::workers && line < L::lines && row < L::rows && column < L::columns;
      return spot;
    }

    template <class Load>
    void for_first(Load load) {
      load(every_line_, spot_of(0));
#pragma unroll
      for (int u = 0; u < L::batch; ++u) load(loads_[u], spot_of(u));
    }

    const uint64_t* word_;
    Tile<L> tile_;
    uint32_t thread_;
    uint32_t rank_;
    // What is the same in all of this thread's rounds, such as a bias.
    typename L::EveryLine every_line_;
    typename L::Loads loads_[L::batch];
  };

  // One instruction of a warp: c (16 x 8) += a (16 x k) b (k x 8). Floats that must not be rounded
  // to TF32 are multiplied as doubles, which is the tensor cores' only way to take them in full.
#define REPRISE_MMA(form, sum, in)                                                      \
    asm("mma.sync.aligned." form " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
        : sum(c[0]), sum(c[1]), sum(c[2]), sum(c[3])                                      \
        : in(a[0]), in(a[1]), in(a[2]), in(a[3]), in(b[0]), in(b[1]))
  template <class T, class Total, class F>
  void mma(Total (&c)[4], const F (&a)[4], const F (&b)[2]) {
    if constexpr (same<Total, double>) {
      REPRISE_MMA("m16n8k8.row.col.f64.f64.f64.f64", "+d", "d");
    } else if constexpr (same<T, float>) {
      REPRISE_MMA("m16n8k8.row.col.f32.tf32.tf32.f32", "+f", "r");
    } else if constexpr (same<T, Half>) {
      REPRISE_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f", "r");
    } else {
      REPRISE_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f", "r");
    }
  }

  }  // namespace reprise
)kernel";

}  // namespace reprise::detail
