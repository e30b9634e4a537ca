#pragma once

#include <cstdint>

#include "core/float8.hpp"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/mma.cuh"

// A warpgroup's asynchronous product of 64 channels by 32 bytes of inputs from registers with activations
// from shared memory. Each warp supplies 16 channels, and its fragments are those of `mma.sync`.

namespace garfish::detail::gpu {

/// Describes rows of 128 bytes, one a token, in the 128-byte swizzle. The tile is aligned to 1024 bytes.
__device__ __forceinline__ std::uint64_t swizzled_tile_descriptor(const void* tile) {
  constexpr std::uint64_t octet_stride = std::uint64_t{1024 / 16} << 32;
  constexpr std::uint64_t swizzle_128 = std::uint64_t{1} << 62;
  return swizzle_128 | octet_stride | shared_address(tile) % (1 << 18) / 16;
}

__device__ __forceinline__ std::uint64_t advance_descriptor(std::uint64_t descriptor, int bytes) {
  // The address is in the low word and never carries out of it.
  return (descriptor & 0xFFFFFFFF00000000) | (static_cast<std::uint32_t>(descriptor) + bytes / 16);
}

/// Orders earlier writes of registers before the products that follow.
__device__ __forceinline__ void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int PendingGroups>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PendingGroups) : "memory");
}

/// Keeps the compiler from moving a use of the registers across a fence or a wait, which do not name them.
__device__ __forceinline__ void pin(Accumulator& sums) {
  asm volatile("" : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)::"memory");
}

__device__ __forceinline__ void pin(WeightFragment& weights) {
  asm volatile(""
               : "+r"(weights.pairs[0]), "+r"(weights.pairs[1]), "+r"(weights.pairs[2]),
                 "+r"(weights.pairs[3]));
}

enum class Accumulate { no = 0, yes = 1 };

// The instruction names each of its registers, so the lists are built up by token count.
// clang-format off
#define GARFISH_SUMS_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define GARFISH_SUMS_32 GARFISH_SUMS_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define GARFISH_SUMS_48 GARFISH_SUMS_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define GARFISH_SUMS_64 GARFISH_SUMS_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define GARFISH_SUMS_80 GARFISH_SUMS_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define GARFISH_SUMS_88 GARFISH_SUMS_80 ", %40, %41, %42, %43"
#define GARFISH_SUMS_96 GARFISH_SUMS_88 ", %44, %45, %46, %47"
#define GARFISH_SUMS_104 GARFISH_SUMS_96 ", %48, %49, %50, %51"
#define GARFISH_SUMS_112 GARFISH_SUMS_104 ", %52, %53, %54, %55"
#define GARFISH_SUMS_120 GARFISH_SUMS_112 ", %56, %57, %58, %59"
#define GARFISH_SUMS_128 GARFISH_SUMS_120 ", %60, %61, %62, %63"
#define GARFISH_SUMS_144 GARFISH_SUMS_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define GARFISH_SUMS_152 GARFISH_SUMS_144 ", %72, %73, %74, %75"
#define GARFISH_SUMS_160 GARFISH_SUMS_152 ", %76, %77, %78, %79"
#define GARFISH_SUMS_168 GARFISH_SUMS_160 ", %80, %81, %82, %83"
#define GARFISH_SUMS_176 GARFISH_SUMS_168 ", %84, %85, %86, %87"
#define GARFISH_SUMS_192 GARFISH_SUMS_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define GARFISH_SUMS_208 GARFISH_SUMS_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define GARFISH_SUMS_224 GARFISH_SUMS_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define GARFISH_SUMS_240 GARFISH_SUMS_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define GARFISH_SUMS_256 GARFISH_SUMS_240 ", %120, %121, %122, %123, %124, %125, %126, %127"

#define GARFISH_BIND_8(i) "+f"(sums[i].x), "+f"(sums[i].y), "+f"(sums[i].z), "+f"(sums[i].w)
#define GARFISH_BIND_16(i) GARFISH_BIND_8(i), GARFISH_BIND_8((i) + 1)
#define GARFISH_BIND_32(i) GARFISH_BIND_16(i), GARFISH_BIND_16((i) + 2)
#define GARFISH_BIND_64(i) GARFISH_BIND_32(i), GARFISH_BIND_32((i) + 4)
#define GARFISH_BIND_128(i) GARFISH_BIND_64(i), GARFISH_BIND_64((i) + 8)

#define GARFISH_WGMMA(tokens, kind, operands, options, ...)                                            \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #tokens kind                                        \
               " {" GARFISH_SUMS_##tokens "}, " operands options                                       \
               : __VA_ARGS__                                                                           \
               : "r"(weights.pairs[0]), "r"(weights.pairs[1]), "r"(weights.pairs[2]),                  \
                 "r"(weights.pairs[3]), "l"(activations), "n"(static_cast<int>(Adds)))

#define GARFISH_WIDTH(tokens, operands, ...)                                                           \
  template <class Element, Accumulate Adds = Accumulate::yes>                                          \
  __device__ __forceinline__ void wgmma(Accumulator (&sums)[(tokens) / 8], const WeightFragment& weights, \
                                        std::uint64_t activations) {                                   \
    if constexpr (std::is_same_v<Element, E4m3>) {                                                     \
      GARFISH_WGMMA(tokens, "k32.f32.e4m3.e4m3", operands, ", 1, 1;", __VA_ARGS__);                    \
    } else if constexpr (is_half<Element>) {                                                           \
      GARFISH_WGMMA(tokens, "k16.f32.f16.f16", operands, ", 1, 1, 0;", __VA_ARGS__);                   \
    } else {                                                                                           \
      GARFISH_WGMMA(tokens, "k16.f32.bf16.bf16", operands, ", 1, 1, 0;", __VA_ARGS__);                 \
    }                                                                                                  \
  }

GARFISH_WIDTH(16, "{%8, %9, %10, %11}, %12, %13", GARFISH_BIND_16(0))
GARFISH_WIDTH(32, "{%16, %17, %18, %19}, %20, %21", GARFISH_BIND_32(0))
GARFISH_WIDTH(48, "{%24, %25, %26, %27}, %28, %29", GARFISH_BIND_32(0), GARFISH_BIND_16(4))
GARFISH_WIDTH(64, "{%32, %33, %34, %35}, %36, %37", GARFISH_BIND_64(0))
GARFISH_WIDTH(80, "{%40, %41, %42, %43}, %44, %45", GARFISH_BIND_64(0), GARFISH_BIND_16(8))
GARFISH_WIDTH(88, "{%44, %45, %46, %47}, %48, %49", GARFISH_BIND_64(0), GARFISH_BIND_16(8), GARFISH_BIND_8(10))
GARFISH_WIDTH(96, "{%48, %49, %50, %51}, %52, %53", GARFISH_BIND_64(0), GARFISH_BIND_32(8))
GARFISH_WIDTH(104, "{%52, %53, %54, %55}, %56, %57", GARFISH_BIND_64(0), GARFISH_BIND_32(8), GARFISH_BIND_8(12))
GARFISH_WIDTH(112, "{%56, %57, %58, %59}, %60, %61", GARFISH_BIND_64(0), GARFISH_BIND_32(8), GARFISH_BIND_16(12))
GARFISH_WIDTH(120, "{%60, %61, %62, %63}, %64, %65", GARFISH_BIND_64(0), GARFISH_BIND_32(8), GARFISH_BIND_16(12), GARFISH_BIND_8(14))
GARFISH_WIDTH(128, "{%64, %65, %66, %67}, %68, %69", GARFISH_BIND_128(0))
GARFISH_WIDTH(144, "{%72, %73, %74, %75}, %76, %77", GARFISH_BIND_128(0), GARFISH_BIND_16(16))
GARFISH_WIDTH(152, "{%76, %77, %78, %79}, %80, %81", GARFISH_BIND_128(0), GARFISH_BIND_16(16), GARFISH_BIND_8(18))
GARFISH_WIDTH(160, "{%80, %81, %82, %83}, %84, %85", GARFISH_BIND_128(0), GARFISH_BIND_32(16))
GARFISH_WIDTH(168, "{%84, %85, %86, %87}, %88, %89", GARFISH_BIND_128(0), GARFISH_BIND_32(16), GARFISH_BIND_8(20))
GARFISH_WIDTH(176, "{%88, %89, %90, %91}, %92, %93", GARFISH_BIND_128(0), GARFISH_BIND_32(16), GARFISH_BIND_16(20))
GARFISH_WIDTH(192, "{%96, %97, %98, %99}, %100, %101", GARFISH_BIND_128(0), GARFISH_BIND_64(16))
GARFISH_WIDTH(208, "{%104, %105, %106, %107}, %108, %109", GARFISH_BIND_128(0), GARFISH_BIND_64(16), GARFISH_BIND_16(24))
GARFISH_WIDTH(224, "{%112, %113, %114, %115}, %116, %117", GARFISH_BIND_128(0), GARFISH_BIND_64(16), GARFISH_BIND_32(24))
GARFISH_WIDTH(240, "{%120, %121, %122, %123}, %124, %125", GARFISH_BIND_128(0), GARFISH_BIND_64(16), GARFISH_BIND_32(24), GARFISH_BIND_16(28))
GARFISH_WIDTH(256, "{%128, %129, %130, %131}, %132, %133", GARFISH_BIND_128(0), GARFISH_BIND_128(16))

/// The product of 64 rows by 128 columns of e4m3, both from shared memory.
template <Accumulate Adds>
__device__ __forceinline__ void wgmma_shared(Accumulator (&sums)[16], std::uint64_t rows, std::uint64_t columns) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 {" GARFISH_SUMS_128 "}, %64, %65, %66, 1, 1;"
               : GARFISH_BIND_128(0)
               : "l"(rows), "l"(columns), "n"(static_cast<int>(Adds)));
}
// clang-format on

}  // namespace garfish::detail::gpu
