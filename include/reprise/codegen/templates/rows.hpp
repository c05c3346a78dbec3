#pragma once

// The kernel for reductions, norms, windows and products with few rows.
//
// A *row* is the set of elements that share the results of their folds. A *team* of threads
// computes those folds, and then stores the row. A *pass* is one walk over the indices of some
// folds. With teams of one thread, the kernel also serves loops without folds.

#include <string_view>

namespace reprise::detail {

inline constexpr std::string_view rows_template = R"kernel(
  namespace reprise {

  // The ways to fold values into one. A sum is never merged with a product before it.
  struct Sum {
    static float none() { return 0; }
    static float of(float a, float b) { return __fadd_rn(a, b); }
    static double of(double a, double b) { return __dadd_rn(a, b); }
  };
  struct Max {
    static float none() { return -INFINITY; }
    template <class T>
    static T of(T a, T b) {
      return snippet::max(a, b);
    }
  };
  struct Min {
    static float none() { return INFINITY; }
    template <class T>
    static T of(T a, T b) {
      return snippet::min(a, b);
    }
  };

  // A running mean and sum of squared deviations (Welford's method), which round as in libtorch's
  // layer norm. The values are those two and their count.
  struct Moments {
    float values[4];

    static Moments none() { return {}; }
    static Moments of(float x, Moments before) {
      const auto [mean, squares, count, unused] = before.values;
      const float after = fmaf(x - mean, 1 / (count + 1), mean);
      return {after, fmaf(x - mean, x - after, squares), count + 1};
    }
    static Moments of(Moments own, Moments other) {
      const float count = own.values[2] + other.values[2], apart = own.values[0] - other.values[0];
      float own_share = 0.5f, other_share = 0.5f;
      // For small equal counts the division would give just that.
      if (own.values[2] != other.values[2] || count > 80) {
        own_share = own.values[2] * (1 / count);
        other_share = other.values[2] * (1 / count);
      }
      return {fmaf(other_share, other.values[0], __fmul_rn(own_share, own.values[0])),
              fmaf(apart * apart * other.values[2], own_share, other.values[1] + own.values[1]),
              count};
    }
  };

  // The same values as libtorch's group norm rounds them.
  struct GroupMoments {
    static Moments none() { return {}; }
    static Moments of(float x, Moments before) {
      const auto [mean, squares, count, unused] = before.values;
      const float after = __fadd_rn(mean, (x - mean) / (count + 1));
      return {after, fmaf(x - mean, x - after, squares), count + 1};
    }
    static Moments of(Moments own, Moments other) {
      const auto [mean, squares, count, unused] = own.values;
      if (other.values[2] == 0) return own;
      const float both = count + other.values[2], apart = other.values[0] - mean;
      float share = 0.5f;
      if (count != other.values[2]) share = other.values[2] / both;
      return {fmaf(apart, share, mean),
              fmaf(apart * apart * count, share, __fadd_rn(squares, other.values[1])), both};
    }
  };

  template <class T>
  T of_lane_apart(T value, int apart) {
    return __shfl_xor_sync(~0u, value, apart);
  }
  inline Moments of_lane_apart(Moments moments, int apart) {
#pragma unroll
    for (int i = 0; i < 3; ++i) moments.values[i] = of_lane_apart(moments.values[i], apart);
    return moments;
  }

  template <class Op, class T, int W>
  void merge(Run<T, W>& run, const Run<T, W>& other) {
#pragma unroll
    for (int e = 0; e < W; ++e) run.at[e] = Op::of(run.at[e], other.at[e]);
  }

  // Merges `Count` runs that are `Apart` runs apart. Those furthest apart meet first.
  template <class Op, int Count, int Apart, class R>
  R merged(const R* first) {
    if constexpr (Count == 1) {
      return *first;
    } else {
      R run = merged<Op, Count / 2, 2 * Apart>(first);
      merge<Op>(run, merged<Op, Count / 2, 2 * Apart>(first + Apart));
      return run;
    }
  }

  // A team has `L::group` threads in each of `L::cluster` blocks. A block has several teams. If
  // they are `L::interleaved`, neighbouring threads belong to different teams.
  template <class L>
  struct Team {
    using Blocks = Cluster<L::cluster>;
    static constexpr int size = L::group * L::cluster, in_block = L::threads / L::group;
    // The distance between a team's threads, and how many of them one warp has.
    static constexpr int stride = L::interleaved ? in_block : 1;
    static constexpr int lanes = stride >= 32 ? 1 : 32 / stride < L::group ? 32 / stride : L::group;
    static constexpr int warps = L::group / lanes;

    const uint32_t rank;
    const uint32_t slot = L::interleaved ? threadIdx.x % in_block : threadIdx.x / L::group;
    const uint32_t local = L::interleaved ? threadIdx.x / in_block : threadIdx.x % L::group;
    const uint32_t member = rank * L::group + local;
    char* room = shared_bytes;

    // Which share of a fold this thread takes. Threads meet first within a warp, then within a
    // block, and then in the cluster. libtorch has whole warps in one block. With a fixed tree,
    // each thread stands for the one that has the same place among those meetings.
    uint32_t share_of_folds() const {
      if constexpr (!L::has_fixed_tree) return member;
      constexpr uint32_t whole_warps = ceil_div(size, 32);
      const uint32_t place = (local % lanes * warps + local / lanes) * L::cluster + rank;
      return place % whole_warps * 32 + place / whole_warps;
    }

    // Gives every thread the team's results for the folds of the pass `P`, merged in a fixed order.
    template <class P>
    void share(typename L::Folds& folds) {
      if constexpr (P::merges_warps_first) {
        among_warps<P, L::threads>(folds, threadIdx.x, true);
        among_lanes<P>(folds);
      } else {
        among_lanes<P>(folds);
        among_warps<P, in_block * warps>(folds, slot * warps + local / lanes, local % lanes == 0);
      }
      among_blocks<P>(folds);
    }

   private:
    template <class P>
    static void among_lanes(typename L::Folds& folds) {
      P::each_fold(folds, [](auto op, auto& run) {
#pragma unroll
        for (int apart = lanes / 2; apart > 0; apart /= 2) {
          auto other = run;
#pragma unroll
          for (auto& value : other.at) value = of_lane_apart(value, apart * stride);
          // All lanes get the same bits only if each puts the lower lane's values first.
          if (L::has_fixed_tree && (threadIdx.x & apart * stride) != 0) {
            const auto own = run;
            run = other, other = own;
          }
          merge<decltype(op)>(run, other);
        }
      });
    }

    // Each fold gets `Count` runs of shared memory, of which this thread `writes` the run `own`.
    template <class P, int Count>
    void among_warps(typename L::Folds& folds, uint32_t own, bool writes) {
      if constexpr (warps > 1) {
        constexpr int each = Count / in_block, apart = each / warps;
        char* const first = room;
        P::each_fold(folds, [&](auto, auto& run) {
          auto* const all = take<Count>(run);
          if (writes) all[own] = run;
        });
        __syncthreads();
        room = first;
        P::each_fold(folds, [&](auto op, auto& run) {
          run = merged<decltype(op), warps, apart>(take<Count>(run) + slot * each + own % apart);
        });
      }
    }

    template <class P>
    void among_blocks(typename L::Folds& folds) {
      if constexpr (L::cluster > 1) {
        if constexpr (P::is_first) Blocks::await_others();
        char* const first = room;
        P::each_fold(folds, [&](auto, auto& run) {
          auto* const all = take<in_block * L::cluster>(run) + slot * L::cluster;
          if (local < L::cluster) Blocks::in_block(all, local)[rank] = run;
        });
        Blocks::template synchronize<L::threads / 32>();
        room = first;
        P::each_fold(folds, [&](auto op, auto& run) {
          run = merged<decltype(op), L::cluster, 1>(take<in_block * L::cluster>(run) +
                                                    slot * L::cluster);
        });
      }
    }

    // Shared memory is never used twice, so that no thread has to wait before it writes.
    template <int Count, class R>
    R* take(const R&) {
      R* const runs = reinterpret_cast<R*>(room);
      room += ceil_div(Count * sizeof(R), 16) * 16;
      return runs;
    }
  };

  // Calls `visit(u, at, ok, inside)` for one batch of the rounds that a thread takes in the pass
  // `P`. A value counts if it is `ok`, and is loaded from a window if it lies `inside` the image.
  template <class L, class P, class Visit>
  __forceinline__ void for_batch(typename L::At at, uint32_t member, uint32_t first, Visit visit) {
#pragma unroll
    for (int u = 0; u < P::batch; ++u) {
      constexpr uint32_t each_round = Team<L>::size * P::width;
      const uint32_t flat = member * P::width + (first + u) * each_round;
      P::place(at, flat);
      const bool exists = P::batches * P::batch * each_round == P::count || flat < P::count;
      const bool inside = exists && P::is_inside(at);
      visit(u, at, P::multiplies_padding ? exists : inside, inside);
    }
  }

  // Walks over a list of indices, as templates/sorting.hpp has made it. For each batch it gives
  // `batch` a function that visits the rounds, as `for_batch` does.
  template <class L, class P, class Batch>
  __forceinline__ void for_list(const uint64_t* word, typename L::At at, uint32_t member,
                                Batch batch) {
    constexpr int apart = Team<L>::size;
    const int* const head = reinterpret_cast<const int*>(P::Heads::base(word) + P::Heads::offset(at));
    const int end = 1 + head[1];
    for (int first = head[0] + member; first < end; first += P::batch * apart) {
      uint32_t entries[P::batch];
      for (int u = 0; u < P::batch; ++u) {
        load_words<4>(entries + u, reinterpret_cast<const char*>(head + first + u * apart),
                      first + u * apart < end);
      }
      batch([&](auto visit) {
        for (int u = 0; u < P::batch; ++u) {
          P::place(at, entries[u]);
          visit(u, at, first + u * apart < end, true);
        }
      });
    }
  }

  // The loads of a batch are all issued before any is awaited.
  template <class L, class P>
  __forceinline__ void run_pass(const uint64_t* word, const typename L::At& row, Team<L>& team,
                                const typename L::Row& of_row,
                                const typename L::Kept (&kept)[L::kept], typename L::Folds& folds) {
    typename L::Folds parts[P::parts];
    for (auto& part : parts) {
      part = folds;
      P::each_fold(part, [](auto op, auto& run) {
        for (auto& value : run.at) value = decltype(op)::none();
      });
    }
    const auto add_batch = [&](auto for_rounds) {
      typename P::Loads loads[P::batch];
      for_rounds([&](int u, auto& at, bool ok, bool in) { load_all(loads[u], word, at, ok, in); });
      for_rounds([&](int u, auto& at, bool ok, bool) { loads[u].load_indexed(word, at, ok); });
      for_rounds([&](int u, auto&, bool ok, bool) {
        if (ok) P::add(word, parts, folds, of_row, kept[u % L::kept], loads[u]);
      });
    };
    if constexpr (P::is_listed) {
      if (team.member == 0) P::start(word, parts[0], of_row);
      for_list<L, P>(word, row, team.member, add_batch);
    } else {
      for (uint32_t first = 0; first < P::batches * P::batch; first += P::batch)
        add_batch([&](auto visit) { for_batch<L, P>(row, team.share_of_folds(), first, visit); });
    }
    folds = parts[0];
#pragma unroll
    for (int part = 1; part < P::parts; ++part) P::merge_parts(folds, parts[part]);
    team.template share<P>(folds);
  }

  template <class L>
  __forceinline__ void rows(const uint64_t* word, uint32_t block) {
    using S = typename L::Stores;
    // This kernel is often too short to hide the start of the next one, and it leaves room for
    // that.
    admit_next();
    Team<L> team{block % L::cluster};
    Team<L>::Blocks::announce();
    const uint32_t unit = block / L::cluster * team.in_block + team.slot;
    const bool live = unit < L::units;
    typename L::At row{};
    L::place_row(row, (live ? unit : 0) * L::rows_in_unit);

    // If the values of a row fit into registers, they are loaded only once, and `kept`.
    typename L::Kept kept[L::kept];
    const auto for_kept = [&](auto visit) {
      L::each_pass([&](auto pass) {
        using P = decltype(pass);
        if constexpr (P::is_first && L::keeps)
          for_batch<L, P>(row, team.share_of_folds(), 0, visit);
      });
    };
    typename S::Loads loads[S::batch];
    const auto for_stores = [&](uint32_t first, auto visit) {
#pragma unroll
      for (int u = 0; u < S::batch; ++u) {
        const uint32_t flat = (team.member + (first + u) * team.size) * S::width;
        typename L::At at = row;
        S::place(at, flat);
        visit(u, at, live && flat < S::count);
      }
    };

    // Weights are fetched while the kernel before this one is still running.
    typename L::Row of_row;
    of_row.load_constants(word, row, true, true);
    for_kept([&](int u, auto& at, bool ok, bool in) { kept[u].load_constants(word, at, ok, in); });
    if constexpr (S::loads_first)
      for_stores(0, [&](int u, auto& at, bool ok) { loads[u].load_constants(word, at, ok, ok); });
    L::each_pass([&](auto pass) {
      using P = decltype(pass);
#pragma unroll
      for (int batch = 0; batch < P::prefetched_batches; ++batch) {
        for_batch<L, P>(row, team.share_of_folds(), batch * P::batch,
                        [&](int, auto& at, bool ok, bool) { P::prefetch(word, at, ok); });
      }
    });
    await_inputs();
    of_row.load_rest(word, row, true, true);

    for_kept([&](int u, auto& at, bool ok, bool in) { kept[u].load_rest(word, at, ok, in); });
    if constexpr (S::loads_first)
      for_stores(0, [&](int u, auto& at, bool ok) { loads[u].load_rest(word, at, ok, ok); });
    of_row.load_indexed(word, row, true);
    for_kept([&](int u, auto& at, bool ok, bool) { kept[u].load_indexed(word, at, ok); });
    typename L::Folds folds{};
    L::each_pass(
        [&](auto pass) { run_pass<L, decltype(pass)>(word, row, team, of_row, kept, folds); });

    // One thread of the team stores the results that the row has only one of.
    const bool stores_row = live && team.member == 0;
    typename L::RowStores::Loads for_row;
    load_all(for_row, word, row, stores_row);
    typename S::Prepared prepared;
    prepared.prepare(word, folds, of_row);

#pragma unroll 1
    for (uint32_t first = 0; first < S::rounds; first += S::batch) {
      if constexpr (!S::loads_first)
        for_stores(first, [&](int u, auto& at, bool ok) { load_all(loads[u], word, at, ok, ok); });
      for_stores(first, [&](int u, auto& at, bool ok) { loads[u].load_indexed(word, at, ok); });
      for_stores(first, [&](int u, auto& at, bool ok) {
        if (ok) S::store(word, at, folds, prepared, kept[u % L::kept], loads[u]);
      });
    }
    for_row.load_indexed(word, row, stores_row);
    if (stores_row) L::RowStores::store(word, row, folds, of_row, for_row);
  }

  }  // namespace reprise
)kernel";

}  // namespace reprise::detail
