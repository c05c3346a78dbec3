#pragma once

// What the pipelined kernels need of Hopper: its tensor memory accelerator (TMA), which copies
// boxes of a tensor into shared memory, and wgmma, with which a *group* of four warps multiplies 64
// rows straight from there.

#include <string_view>

namespace reprise::detail {

inline constexpr std::string_view hopper_support = R"kernel(
  namespace reprise {

  // A barrier in shared memory. A phase ends when all arrivals and all expected bytes have come.
  struct Barrier {
    uint32_t address;

    void initialize(int arrivals) const {
      asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals));
    }
    void arrive() const {
      asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
    }
    // Arrives at the same barrier in the block `rank` of the cluster.
    void arrive_in(uint32_t rank) const {
      asm volatile(
          "{ .reg .b32 far; mapa.shared::cluster.u32 far, %0, %1;"
          "  mbarrier.arrive.shared::cluster.b64 _, [far]; }" ::"r"(address),
          "r"(rank)
          : "memory");
    }
    void arrive_for_warp() const {
      __syncwarp();
      if (threadIdx.x % 32 == 0) arrive();
    }
    void arrive_and_expect(int bytes) const {
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address),
                   "r"(bytes)
                   : "memory");
    }
    // Waits for the end of a phase. The phases count from 0, and the phase -1 is over from the
    // start.
    void await(uint32_t phase) const {
      asm volatile(
          "{ .reg .pred over; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1;"
          "  @!over bra AGAIN; }" ::"r"(address),
          "r"(phase & 1)
          : "memory");
    }
  };

  // One copy by the TMA, of a box of the tensor that `map` describes. Elements beyond that are
  // zeros. It may go `ToBoth` blocks of a pair.
  template <bool ToBoth = false>
  struct Copy {
    const uint64_t* map;
    uint32_t to;
    Barrier done;

#define REPRISE_COPY_AS(form, operands, ...)                                                 \
    asm volatile("cp.async.bulk.tensor." form " [%0], [%1, " operands ";" ::"r"(to), "l"(map), \
                 "r"(done.address), __VA_ARGS__                                                \
                 : "memory")
#define REPRISE_FORM(rank, mode) rank ".shared::cluster.global" mode ".mbarrier::complete_tx::bytes"
#define REPRISE_COPY(rank, mode, coordinates, rest, ...)                 \
    if constexpr (ToBoth)                                                  \
      REPRISE_COPY_AS(REPRISE_FORM(rank, mode) ".multicast::cluster",      \
                      "{" coordinates "}], [%2]" rest ", 3", __VA_ARGS__); \
    else                                                                   \
      REPRISE_COPY_AS(REPRISE_FORM(rank, mode), "{" coordinates "}], [%2]" rest, __VA_ARGS__)

    void box(int a, int b) const { REPRISE_COPY("2d", "", "%3, %4", "", "r"(a), "r"(b)); }
    void box(int a, int b, int c) const {
      REPRISE_COPY("3d", "", "%3, %4, %5", "", "r"(a), "r"(b), "r"(c));
    }
    void box(int a, int b, int c, int d) const {
      REPRISE_COPY("4d", "", "%3, %4, %5, %6", "", "r"(a), "r"(b), "r"(c), "r"(d));
    }
    void box(int a, int b, int c, int d, int e) const {
      REPRISE_COPY("5d", "", "%3, %4, %5, %6, %7", "", "r"(a), "r"(b), "r"(c), "r"(d), "r"(e));
    }
    // One tap of the windows that follow the one whose corner is at `x` and `y`.
    void pixels(int channel, int x, int y, int image, uint16_t tap_x, uint16_t tap_y) const {
      REPRISE_COPY("4d", ".im2col", "%3, %4, %5, %6", ", {%7, %8}", "r"(channel), "r"(x), "r"(y),
                   "r"(image), "h"(tap_x), "h"(tap_y));
    }
  };

  // Slots at the start of shared memory, which one thread fills in turn and `L::readers` warps
  // read. Each thread has its own place in the ring. If the block `L::is_paired`, a slot is free
  // only when the readers of both blocks have left it.
  template <class L>
  struct Ring {
    uint32_t base = shared_address(shared_bytes);
    uint32_t slot = 0;
    uint32_t lap = 0;

    uint32_t address() const { return base + slot * L::slot_bytes; }
    void advance(uint32_t by = 1) {
      slot += by;
      if (slot >= L::slots) slot -= L::slots, ++lap;
    }

    Barrier filled() const { return barrier(slot); }
    Barrier emptied() const { return barrier(L::slots + slot); }
    Barrier spare_barrier(uint32_t number) const { return barrier(2 * L::slots + number); }

    // Waits until the slot is free, and gives the barrier for copies of this many `bytes` into it.
    Barrier claim(int bytes) const {
      emptied().await(lap - 1);
      filled().arrive_and_expect(bytes);
      return filled();
    }

    // All threads call this first. `arrivals(n)` is the count of the spare barrier `n`.
    template <class Arrivals>
    void set_up(const uint64_t* word, uint32_t spares, Arrivals arrivals) const {
      const uint32_t own = threadIdx.x;
      if (own < L::maps)
        asm volatile("prefetch.tensormap [%0];" ::"l"(word + L::first_map + 16 * own));
      if (own < 2 * L::slots + spares) {
        barrier(own).initialize(own < L::slots       ? 1
                                : own < 2 * L::slots ? L::readers * (L::is_paired ? 2 : 1)
                                                     : arrivals(own - 2 * L::slots));
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
      }
      L::is_paired ? Cluster<2>::synchronize<0>() : __syncthreads();
    }

   private:
    Barrier barrier(uint32_t number) const { return {base + L::barriers_offset + 8 * number}; }
  };

  // Tells wgmma where an operand lies, in lines of `LineBytes` that the TMA has swizzled. They run
  // along the sum, unless the operand is `Transposed`. They then have 64 of its rows or columns,
  // and the lines for the next 64 lie `Next` bytes further on. Each `instruction` takes 32 bytes of
  // the sum.
  template <int LineBytes, bool Transposed = false, int Next = 16>
  uint64_t descriptor(uint32_t address, int instruction) {
    constexpr uint64_t eight_lines = 8 * LineBytes, swizzle = LineBytes == 128 ? 1 : 2;
    constexpr uint64_t layout = uint64_t(Next) / 16 << 16 | eight_lines / 16 << 32 | swizzle << 62;
    return layout | (address % (1 << 18) / 16 + instruction * (Transposed ? 16 * 128 : 32) / 16);
  }

  // The compiler does not know that wgmma goes on after its instruction. It moves no use of the
  // sums across this.
  template <int Count>
  __forceinline__ void pin(float* sums) {
#pragma unroll
    for (int i = 0; i < Count; ++i) asm volatile("" : "+f"(sums[i]));
  }

  inline void begin_wgmma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
  inline void end_wgmma() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

  // Waits for all but the `Latest` batches of instructions.
  template <int Latest>
  void await_wgmma() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Latest) : "memory");
  }

  // The number of this thread's warp, in a form that the compiler knows to be the same in all
  // lanes.
  inline uint32_t uniform_warp() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

  }  // namespace reprise
)kernel";

}  // namespace reprise::detail
