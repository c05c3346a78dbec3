#pragma once

// The CUDA source with which every kind of kernel loads and stores.

#include <string_view>

namespace reprise::detail {

/// From this architecture on, a kernel may be launched while the one before it is still running.
inline constexpr int early_start_architecture = 90;

/// Such a kernel calls `await_inputs` before it touches memory that another kernel writes.
inline constexpr std::string_view early_start_support = R"kernel(
  // Lets the next kernel be launched. That one still waits for this one to end.
  __device__ __forceinline__ void admit_next() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
  }

  // Waits for the kernel before this one, and then lets the next one be launched.
  __device__ __forceinline__ void await_inputs() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
    admit_next();
  }
)kernel";

inline constexpr std::string_view memory_support = R"kernel(
  namespace reprise {

  // The indices of one element: `i` are those of the loop, and `k` those of a fold.
  template <int Rank, class Index = int>
  struct Indices {
    Index i[Rank];
    int k[3];
  };

  // `W` neighbouring elements. A run of one stands for any number of equal elements.
  template <class T, int W>
  struct alignas(sizeof(T) * W < 16 ? sizeof(T) * W : 16) Run {
    T at[W];
    T operator[](int e) const { return at[e % W]; }
  };

  // A run as it was loaded. Unpacking it at once would make the thread wait for the load.
  template <class T, int W>
  using Words = Run<uint32_t, (sizeof(T) * W + 3) / 4>;

  // The compiler is not told the address space, since NVRTC 13.0 then does not always terminate.
  inline char* global(uint64_t word) { return reinterpret_cast<char*>(word); }

  inline void prefetch(const char* at, bool wanted) {
    if (wanted) asm volatile("prefetch.global.L2 [%0];" ::"l"(at));
  }

  // Gives zeros unless the words are wanted. A branch would keep the next load from being issued.
#define REPRISE_LOAD(form, place, ...)                                                  \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %" place ", 0; @p ld.global." form "; }" \
                 : __VA_ARGS__                                                            \
                 : "l"(at), "r"(int(wanted)))
  template <int Bytes>
  void load_words(uint32_t* to, const char* at, bool wanted) {
#pragma unroll
    for (int i = 0; i < (Bytes + 3) / 4 && i < 4; ++i) to[i] = 0;
    if constexpr (Bytes == 1) REPRISE_LOAD("u8 %0, [%1]", "2", "+r"(to[0]));
    if constexpr (Bytes == 2) REPRISE_LOAD("u16 %0, [%1]", "2", "+r"(to[0]));
    if constexpr (Bytes == 4) REPRISE_LOAD("u32 %0, [%1]", "2", "+r"(to[0]));
    if constexpr (Bytes == 8) REPRISE_LOAD("v2.u32 {%0, %1}, [%2]", "3", "+r"(to[0]), "+r"(to[1]));
    if constexpr (Bytes >= 16) {
      REPRISE_LOAD("v4.u32 {%0, %1, %2, %3}, [%4]", "5", "+r"(to[0]), "+r"(to[1]), "+r"(to[2]),
                   "+r"(to[3]));
    }
    if constexpr (Bytes > 16) load_words<Bytes - 16>(to + 4, at + 16, wanted);
  }

  // Loads the element `e` of a run, after those before it.
  template <class T, int Count>
  void load_element(Run<uint32_t, Count>& all, int e, const char* at, bool wanted) {
    uint32_t part;
    uint32_t* const word = all.at + e * sizeof(T) / 4;
    const int shift = e * sizeof(T) % 4 * 8;
    load_words<sizeof(T)>(shift == 0 ? word : &part, at, wanted);
    if (shift != 0) *word |= part << shift;
  }

  // Loads elements that are `step` bytes apart, of which `count` exist.
  template <class T, int W>
  Words<T, W> spaced_words(const char* at, int64_t step, bool wanted, int count = W) {
    Words<T, W> all{};
#pragma unroll
    for (int e = 0; e < W; ++e) load_element<T>(all, e, at + e * step, wanted && e < count);
    return all;
  }

  // The same with a constant `Step`, where 0 means that the elements are neighbours and aligned.
  template <class T, int W, int Step>
  Words<T, W> words(const char* at, bool wanted, int count = W) {
    if constexpr (Step != 0) return spaced_words<T, W>(at, Step, wanted, count);
    Words<T, W> all{};
    load_words<sizeof(T) * W>(all.at, at, wanted);
    return all;
  }

  // The values of a coordinate. If they are an aligned run, the compiler gets to see that they
  // share their upper bits, and computes only once what depends on those alone.
  template <int W, bool IsRun>
  Words<int, W> counting(int first, int step) {
    Words<int, W> all;
    for (int e = 0; e < W; ++e) all.at[e] = IsRun ? (first & -W) | e : first + e * step;
    return all;
  }

  template <class T, int W>
  T element(const Run<uint32_t, W>& all, int e) {
    const uint32_t bits = all.at[e * sizeof(T) / 4] >> (e * sizeof(T) % 4 * 8);
    if constexpr (same<T, float>) return __uint_as_float(bits);
    if constexpr (same<T, double>) return __hiloint2double(all.at[2 * e + 1], bits);
    if constexpr (same<T, Half> || same<T, BFloat16>) {
      return T{uint16_t(bits)};
    } else if constexpr (sizeof(T) == 8) {
      return T(uint64_t(all.at[2 * e + 1]) << 32 | bits);
    } else {
      return T(same<T, bool> ? uint8_t(bits) : bits);
    }
  }

  // Stores a run. `Step` is as for `words`.
  template <int Step, class T, int W>
  void put(void* at, const Run<T, W>& run) {
    if constexpr (Step == 0) {
      *static_cast<Run<T, W>*>(at) = run;
    } else {
#pragma unroll
      for (int e = 0; e < W; ++e)
        *reinterpret_cast<T*>(static_cast<char*>(at) + e * Step) = run.at[e];
    }
  }

  // Generated sets of loads have these two parts, since constants may be loaded before
  // `await_inputs`. Their third part is `load_indexed`, which has to wait for the first two.
  template <class Loads, class At>
  void load_all(Loads& loads, const uint64_t* word, const At& at, bool ok, bool inside = true) {
    loads.load_constants(word, at, ok, inside);
    loads.load_rest(word, at, ok, inside);
  }

  template <class A>
  Number<A> number(uint64_t word) {
    if constexpr (same<A, float>) return {__uint_as_float(uint32_t(word))};
    if constexpr (same<A, double>) return {__longlong_as_double(word)};
    return {A(word)};
  }

  // The compiler cannot tell that `zero` is 0, so it merges no arithmetic across this.
  template <class A>
  A sealed(A a, uint32_t zero) {
    if constexpr (same<A, float>) return __uint_as_float(__float_as_uint(a) ^ zero);
    if constexpr (same<A, double>) return __longlong_as_double(__double_as_longlong(a) ^ zero);
    if constexpr (same<A, int32_t> || same<A, int64_t>) return a ^ A(zero);
    return a;
  }

  struct Nothing {};

  }  // namespace reprise
)kernel";

/// What the kernels with folds add to that.
inline constexpr std::string_view shared_memory_support = R"kernel(
  extern __shared__ __align__(1024) char shared_bytes[];

  namespace reprise {

  constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

  template <class To, class A>
  To as(A a) {
    return To(widen(a));
  }
  template <class To, class A>
  To as(Number<A> a) {
    return To(a.value);
  }

  // A number of the 16-bit type `T` that has been widened once for many uses.
  template <class T>
  struct Widened {
    Widened() = default;
    Widened(T narrow) : value(widen(narrow)) {}
    operator T() const { return convert<T>(value); }
    float value;
  };
  template <class T>
  float widen(Widened<T> a) {
    return a.value;
  }
  template <class To, class T>
  auto operand(Widened<T> a) {
    if constexpr (same<To, T>) return a.value;
    if constexpr (!same<To, T>) return operand<To>(a.value);
  }

  inline uint32_t shared_address(const void* at) { return __cvta_generic_to_shared(at); }

  // A barrier for the first `Warps` warps of the block.
  template <int Warps>
  void synchronize_warps() {
    asm volatile("bar.sync %0, %1;" ::"n"(ceil_div(Warps, 4)), "n"(32 * Warps) : "memory");
  }

  // The blocks that share out one sum. They hand their parts over through shared memory.
  template <int Size>
  struct Cluster {
    // A block's shared memory may be written only once that block has started. So each thread calls
    // `announce` at its start, and `await_others` before it uses `in_block`.
    static void announce() {
      if constexpr (Size > 1) asm volatile("barrier.cluster.arrive.relaxed;");
    }
    static void await_others() {
      if constexpr (Size > 1) asm volatile("barrier.cluster.wait;" ::: "memory");
    }

    // The same place in the shared memory of the block `rank`.
    template <class S>
    static S* in_block(S* own, uint32_t rank) {
      S* other = own;
      if constexpr (Size > 1) asm("mapa.u64 %0, %1, %2;" : "=l"(other) : "l"(own), "r"(rank));
      return other;
    }

    // The first `Warps` warps of each block call this. Any others have to exit.
    template <int Warps>
    static void synchronize() {
      if constexpr (Size == 1) synchronize_warps<Warps>();
      if constexpr (Size > 1)
        asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
    }

    // A block whose shared memory the others read must not end before they do.
    static void await_readers() {
      if constexpr (Size > 1)
        asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
    }
  };

  }  // namespace reprise
)kernel";

}  // namespace reprise::detail
