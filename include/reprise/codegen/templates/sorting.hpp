#pragma once

// The kernel that turns the indices of a scatter into one list for each *key*, which is a value
// that an index can have. A list holds the positions of the indices with its key, in rising order.
//
// The result is one array of integers. It starts with a *head* for each key, and one more. The list
// of a key begins `head[0]` entries after its head, and ends where the next list begins.
//
// Each block takes a range of the keys, and reads all indices twice: first to count, and then to
// place them. So no block waits for another, and one launch does it all.

#include <string_view>

namespace reprise::detail {

inline constexpr std::string_view sorting_template = R"kernel(
  namespace reprise {

  // Each warp walks over its own stretch of the indices. All its lanes call `visit(position, key)`
  // together, and beyond the last index they get a key that no block has.
  template <class L, class Visit>
  __forceinline__ void for_keys(const uint64_t* word, Visit visit) {
    constexpr int batch = 8, stretch = ceil_div(L::count, L::threads) * 32;
    const int begin = threadIdx.x / 32 * stretch, end = min(begin + stretch, L::count);
    for (int first = begin; first < end; first += 32 * batch) {
      typename L::Loads loads[batch];
      const auto position = [&](int u) { return first + 32 * u + int(threadIdx.x % 32); };
      for (int u = 0; u < batch; ++u) {
        typename L::At at{};
        L::place(at, position(u));
        load_all(loads[u], word, at, position(u) < end);
      }
      for (int u = 0; u < batch; ++u) {
        int key;
        L::find_key(word, key, loads[u]);
        visit(position(u), position(u) < end ? key : 0x7fffffff);
      }
    }
  }

  template <class L>
  __forceinline__ void sorting(const uint64_t* word, uint32_t block) {
    constexpr int warps = L::threads / 32, each = L::keys_in_block;
    int* const lists = L::lists(word);
    const int first_key = block * each, own = threadIdx.x;
    // For each warp and key, this first counts the indices, and then says where the next one goes.
    int* const places = reinterpret_cast<int*>(shared_bytes);
    int* const of_warp = places + threadIdx.x / 32 * each;
    int* const lengths = places + warps * each;
    int& before_block = lengths[each];
    for (int i = own; i <= (warps + 1) * each; i += L::threads) places[i] = 0;
    __syncthreads();
    await_inputs();

    int lower = 0;
    for_keys<L>(word, [&](int, int key) {
      lower += key < first_key;
      if (uint32_t(key - first_key) < each) atomicAdd(of_warp + (key - first_key), 1);
    });
    for (int apart = 16; apart > 0; apart /= 2) lower += __shfl_xor_sync(~0u, lower, apart);
    if (own % 32 == 0) atomicAdd(&before_block, lower);
    __syncthreads();

    for (int warp = 0; warp < warps && own < each; ++warp) lengths[own] += places[warp * each + own];
    __syncthreads();
    if (const int key = first_key + own; own < each && key <= L::keys) {
      int next = L::keys + 1 + before_block;
      for (int i = 0; i < own; ++i) next += lengths[i];
      lists[key] = next - key;
      for (int warp = 0; warp < warps; ++warp) {
        const int count = places[warp * each + own];
        places[warp * each + own] = next;
        next += count;
      }
    }
    __syncthreads();

    for_keys<L>(word, [&](int position, int key) {
      const bool is_ours = uint32_t(key - first_key) < each;
      const uint32_t ours = __ballot_sync(~0u, is_ours);
      if (is_ours) {
        const uint32_t alike = __match_any_sync(ours, key);
        const int place = of_warp[key - first_key] + __popc(alike & ((1u << own % 32) - 1));
        lists[place] = position;
        __syncwarp(ours);
        if (alike >> own % 32 == 1) of_warp[key - first_key] = place + 1;
      }
      __syncwarp();
    });
  }

  }  // namespace reprise
)kernel";

}  // namespace reprise::detail
