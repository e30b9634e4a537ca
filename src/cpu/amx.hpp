#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "cpu/kernel.hpp"

// Intel's matrix instructions. They are assembly because GCC's intrinsics take registers only as literals,
// and hide from the compiler which memory they read.

namespace garfish::detail::cpu::amx {

/// `configure` makes each of the eight registers a matrix of this size.
inline constexpr int rows = 16;
inline constexpr int row_bytes = 64;

/// Configures AMX for the calling thread, and returns the configuration that it had.
inline ThreadState configure() {
  struct Configuration {
    std::uint8_t palette = 1;
    std::array<std::uint8_t, 15> reserved{};
    std::array<std::uint16_t, 16> bytes_in_a_row{row_bytes, row_bytes, row_bytes, row_bytes,
                                                 row_bytes, row_bytes, row_bytes, row_bytes};
    std::array<std::uint8_t, 16> row_counts{rows, rows, rows, rows, rows, rows, rows, rows};
  };
  static constexpr Configuration ours;
  ThreadState before;
  asm volatile("sttilecfg %0" : "=m"(before));
  asm volatile("ldtilecfg %0" : : "m"(ours));
  return before;
}

/// Some libraries, ggml among them, configure a thread only once, and would crash if we left it otherwise.
/// Where there was no configuration, this releases the registers.
inline void restore(const ThreadState& configuration) {
  asm volatile("ldtilecfg %0" : : "m"(configuration));
}

template <int Register>
[[gnu::always_inline]] inline void zero() {
  asm volatile("tilezero %%tmm%c0" : : "i"(Register));
}

template <int Register>
[[gnu::always_inline]] inline void load(const void* from) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2"
               :
               : "r"(from), "r"(std::ptrdiff_t{row_bytes}), "i"(Register)
               : "memory");
}

template <int Register>
[[gnu::always_inline]] inline void store(void* to) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)"
               :
               : "r"(to), "r"(std::ptrdiff_t{row_bytes}), "i"(Register)
               : "memory");
}

/// sums[i][j] += left[i][k] . right[k][j] for each k, where the sums are f32 and the others pairs of bf16.
template <int Sums, int Left, int Right>
[[gnu::always_inline]] inline void add_product() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Left), "i"(Right));
}

}  // namespace garfish::detail::cpu::amx
