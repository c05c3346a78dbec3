#pragma once

// The CUDA source with which a kernel stores at indices. Several threads may have the same index,
// so each way to combine a value with what is in memory is atomic.

#include <string_view>

namespace reprise::detail {

inline constexpr std::string_view scatter_support = R"kernel(
  namespace reprise {

  // An integer with the size of `T`.
  template <class T, bool IsSigned = false>
  auto bits_of() {
    if constexpr (sizeof(T) == 2) return uint16_t{};
    if constexpr (sizeof(T) == 4 && IsSigned) return int32_t{};
    if constexpr (sizeof(T) == 4 && !IsSigned) return uint32_t{};
    if constexpr (sizeof(T) == 8 && IsSigned) return int64_t{};
    if constexpr (sizeof(T) == 8 && !IsSigned) return uint64_t{};
  }

  // Replaces an element by `changed(element)`, and tries again if another thread has come between.
  template <class T, class Change>
  void change(char* at, Change changed) {
    using Bits = decltype(bits_of<T>());
    for (Bits seen = *reinterpret_cast<volatile Bits*>(at);;) {
      const Bits wanted = __builtin_bit_cast(Bits, changed(__builtin_bit_cast(T, seen)));
      if (wanted == seen) return;
      const Bits found = atomicCAS(reinterpret_cast<Bits*>(at), seen, wanted);
      if (found == seen) return;
      seen = found;
    }
  }

  // Each of these ways takes an aligned run.
  struct Replace {
    template <class T, int W>
    static void into(char* at, const Run<T, W>& run) {
      put<0>(at, run);
    }
  };
  template <bool IsMax>
  struct Extreme {
    template <class T, int W>
    static void into(char* at, const Run<T, W>& run) {
      const Words<T, W> before = words<T, W, 0>(at, true);
      for (int e = 0; e < W; ++e) {
        const auto old = widen(element<T>(before, e)), value = widen(run.at[e]);
        // What is there only moves one way, and a NaN stays.
        if (old == old && !(IsMax ? value <= old : value >= old)) one(at + e * sizeof(T), run.at[e]);
      }
    }

   private:
    // The bits of floats are ordered as integers are, but the negative ones in reverse. A NaN gets
    // the bits that beat all others.
    template <class T>
    static void one(char* at, T value) {
      if constexpr (sizeof(T) == 2) {
        change<T>(at, [&](T old) {
          return IsMax ? snippet::highest(old, value) : snippet::lowest(old, value);
        });
      } else {
        using Unsigned = decltype(bits_of<T>());
        using Signed = decltype(bits_of<T, true>());
        const Unsigned bits =
            value == value ? __builtin_bit_cast(Unsigned, value) : ~Unsigned{} >> IsMax;
        if (!floating<T> || Signed(bits) >= 0) {
          Signed* const place = reinterpret_cast<Signed*>(at);
          IsMax ? atomicMax(place, Signed(bits)) : atomicMin(place, Signed(bits));
        } else {
          Unsigned* const place = reinterpret_cast<Unsigned*>(at);
          IsMax ? atomicMin(place, bits) : atomicMax(place, bits);
        }
      }
    }
  };
  using Highest = Extreme<true>;
  using Lowest = Extreme<false>;
  struct Add {
    template <class T, int W>
    static void into(char* at, const Run<T, W>& run) {
#if __CUDA_ARCH__ >= 900
      if constexpr ((same<T, float> || sizeof(T) == 2) && W > 1)
        pairs<T>(at, __builtin_bit_cast(Words<T, W>, run));
      else
#endif
        for (int e = 0; e < W; ++e) one(at + e * sizeof(T), run.at[e]);
    }

   private:
    template <class T>
    static void one(char* at, T value) {
      if constexpr (sizeof(T) == 2) {
        change<T>(at, [&](T old) { return convert<T>(widen(old) + widen(value)); });
      } else if constexpr (same<T, int64_t>) {
        atomicAdd(reinterpret_cast<uint64_t*>(at), uint64_t(value));
      } else {
        atomicAdd(reinterpret_cast<T*>(at), value);
      }
    }

    // From compute capability 9.0 on, one instruction adds up to 16 bytes.
#define REPRISE_ADD(form, places, ...)                                                           \
    if constexpr (same<T, float>)                                                                  \
      asm volatile("red.global.add" form ".f32 [%0], " places ";" ::"l"(at), __VA_ARGS__);         \
    if constexpr (same<T, Half>)                                                                   \
      asm volatile("red.global.add.noftz" form ".f16x2 [%0], " places ";" ::"l"(at), __VA_ARGS__); \
    if constexpr (same<T, BFloat16>)                                                               \
    asm volatile("red.global.add.noftz" form ".bf16x2 [%0], " places ";" ::"l"(at), __VA_ARGS__)
    template <class T, int Count>
    static void pairs(char* at, const Run<uint32_t, Count>& all) {
      for (int i = 0; i < Count; i += 4, at += 16) {
        const uint32_t* word = all.at + i;
        if constexpr (Count == 1) {
          REPRISE_ADD("", "%1", "r"(word[0]));
        } else if constexpr (Count == 2) {
          REPRISE_ADD(".v2", "{%1, %2}", "r"(word[0]), "r"(word[1]));
        } else {
          REPRISE_ADD(".v4", "{%1, %2, %3, %4}", "r"(word[0]), "r"(word[1]), "r"(word[2]),
                      "r"(word[3]));
        }
      }
    }
  };

  // The elements of `run` lie `step` bytes apart, and each is moved by its shift. They are aligned
  // neighbours if the store `IsRun` and has one shift for all.
  template <class Way, bool IsRun, class T, int W, int Shifts>
  void scatter(char* at, int64_t step, const Run<int64_t, Shifts>& shifts, const Run<T, W>& run) {
    if constexpr (IsRun && Shifts == 1) {
      Way::into(at + shifts[0], run);
    } else {
      for (int e = 0; e < W; ++e) Way::into(at + e * step + shifts[e], Run<T, 1>{run.at[e]});
    }
  }

  }  // namespace reprise
)kernel";

}  // namespace reprise::detail
