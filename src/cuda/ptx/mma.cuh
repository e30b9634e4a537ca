#pragma once

#include <cstdint>

#include "cuda/ptx/pairs.cuh"

namespace garfish::detail::gpu {

/// A lane's share of 16 channels by 16 inputs. Registers 0 and 2 are its even channel, 1 and 3 its odd one.
struct WeightFragment {
  std::uint32_t pairs[4];
};

/// A lane's share of 16 inputs by 8 tokens.
struct ActivationFragment {
  std::uint32_t pairs[2];
};

/// A lane's share of the f32 sums of 16 channels by 8 tokens, an octet: x and y are two tokens of its even
/// channel, z and w the same tokens of its odd one.
using Accumulator = float4;

__device__ __forceinline__ void add(Accumulator& sums, const Accumulator& more) {
  sums = {sums.x + more.x, sums.y + more.y, sums.z + more.z, sums.w + more.w};
}

__device__ __forceinline__ void scale_tokens(Accumulator& sums, float2 factors) {
  sums = {sums.x * factors.x, sums.y * factors.y, sums.z * factors.x, sums.w * factors.y};
}

template <class Element>
__device__ __forceinline__ void mma(Accumulator& sums, const WeightFragment& weights,
                                    const ActivationFragment& activations) {
#define GARFISH_MMA(type)                                                                           \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                                        \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                        \
      : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)                                      \
      : "r"(weights.pairs[0]), "r"(weights.pairs[1]), "r"(weights.pairs[2]), "r"(weights.pairs[3]), \
        "r"(activations.pairs[0]), "r"(activations.pairs[1]))
  if constexpr (is_half<Element>) {
    GARFISH_MMA("f16");
  } else {
    GARFISH_MMA("bf16");
  }
#undef GARFISH_MMA
}

__device__ __forceinline__ std::uint32_t load_shared_16(std::uint32_t address) {
  std::uint32_t value = 0;
  asm volatile("ld.shared.u16 %0, [%1];" : "=r"(value) : "r"(address) : "memory");
  return value;
}

/// Loads four matrices of 8 by 8 from shared memory. Lane l points at row l % 8 of matrix l / 8.
__device__ __forceinline__ void load_matrices(std::uint32_t& first, std::uint32_t& second,
                                              std::uint32_t& third, std::uint32_t& fourth,
                                              std::uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(first), "=r"(second), "=r"(third), "=r"(fourth)
               : "r"(row)
               : "memory");
}

/// Loads one step of a tile. Lane l points at fragment row l % 16, from input l / 16 * 8 on.
__device__ __forceinline__ void load_step(WeightFragment& weights, std::uint32_t row) {
  load_matrices(weights.pairs[0], weights.pairs[1], weights.pairs[2], weights.pairs[3], row);
}

/// Loads two consecutive steps of 8 tokens. Lane l points at token l % 8, from input l / 8 * 8 on.
__device__ __forceinline__ void load_two_steps(ActivationFragment& first, ActivationFragment& second,
                                               std::uint32_t row) {
  load_matrices(first.pairs[0], first.pairs[1], second.pairs[0], second.pairs[1], row);
}

}  // namespace garfish::detail::gpu
