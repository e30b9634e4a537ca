#pragma once

#include <cstdint>

// Loads and stores with an `l2_policy`.

namespace garfish::detail::gpu {

/// Loads 1, 2 or 4 words that this multiprocessor will not read again.
template <int Words>
// NOLINTNEXTLINE(readability-non-const-parameter): the assembly writes through it.
__device__ __forceinline__ void stream_in(std::uint32_t* to, const void* from, std::uint64_t policy) {
  if constexpr (Words == 1) {
    asm volatile("ld.global.L1::no_allocate.L2::cache_hint.b32 %0, [%1], %2;"
                 : "=r"(to[0])
                 : "l"(from), "l"(policy));
  } else if constexpr (Words == 2) {
    asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v2.b32 {%0, %1}, [%2], %3;"
                 : "=r"(to[0]), "=r"(to[1])
                 : "l"(from), "l"(policy));
  } else {
    asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.b32 {%0, %1, %2, %3}, [%4], %5;"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "l"(from), "l"(policy));
  }
}

__device__ __forceinline__ void stream_out(void* to, uint4 words, std::uint64_t policy) {
  asm volatile("st.global.L2::cache_hint.v4.b32 [%0], {%1, %2, %3, %4}, %5;" ::"l"(to), "r"(words.x),
               "r"(words.y), "r"(words.z), "r"(words.w), "l"(policy));
}

}  // namespace garfish::detail::gpu
