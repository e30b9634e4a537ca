#pragma once

#include <cuda.h>

#include <cstdint>

// Asynchronous copies, predicated stores and writes across a cluster, in the forms that CCCL does not wrap.

namespace garfish::detail::gpu {

__device__ __forceinline__ std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

// Functions that end in `_if` are predicated rather than branched around, so that a series issues back to
// back.

/// Copies the first `bytes` of 16, and writes zeros for the rest.
__device__ __forceinline__ void copy_16_async_if(bool condition, std::uint32_t to, const void* from,
                                                 int bytes = 16) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %3, 0; @p cp.async.cg.shared.global [%0], [%1], 16, %2; }" ::"r"(to),
      "l"(from), "r"(bytes), "r"(static_cast<int>(condition))
      : "memory");
}

__device__ __forceinline__ void copy_4_async(std::uint32_t to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

// NOLINTBEGIN(readability-non-const-parameter): the assembly writes through them.
__device__ __forceinline__ void store_if(bool condition, std::uint32_t* to, std::uint32_t value) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p st.global.b32 [%0], %1; }" ::"l"(to), "r"(value),
               "r"(static_cast<int>(condition)));
}

__device__ __forceinline__ void store_if(bool condition, std::uint16_t* to, std::uint16_t value) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p st.global.b16 [%0], %1; }" ::"l"(to), "h"(value),
               "r"(static_cast<int>(condition)));
}

__device__ __forceinline__ void store_if(bool condition, uint2* to, uint2 value) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p st.global.v2.b32 [%0], {%1, %2}; }" ::"l"(to),
               "r"(value.x), "r"(value.y), "r"(static_cast<int>(condition)));
}

__device__ __forceinline__ void store_if(bool condition, float* to, float value) {
  store_if(condition, reinterpret_cast<std::uint32_t*>(to), __float_as_uint(value));
}

/// For a word that another GPU is polling. With a plain store that would be a data race.
__device__ __forceinline__ void post_if(bool condition, std::uint32_t* to, std::uint32_t value) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p st.relaxed.sys.global.b32 [%0], %1; }" ::"l"(to),
               "r"(value), "r"(static_cast<int>(condition)));
}
// NOLINTEND(readability-non-const-parameter)

/// Arrives once this thread's `cp.async` copies so far have landed.
__device__ __forceinline__ void arrive_after_copies(std::uint64_t* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(barrier)) : "memory");
}

__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}

/// Data that is read once should be the first to leave L2.
__device__ __forceinline__ std::uint64_t l2_policy(bool read_once) {
  std::uint64_t policy = 0;
  if (read_once) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  }
  return policy;
}

/// Has the barrier also wait for this many more bytes, without arriving at it.
__device__ __forceinline__ void expect_more_bytes(std::uint64_t* barrier, int bytes) {
  asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes)
               : "memory");
}

/// Addresses and size are multiples of 16. The barrier counts the bytes as they land. With `shared::cluster`
/// as the destination, a copy would be a call into the driver on sm_120.
__device__ __forceinline__ void copy_bulk(void* to, const void* from, int bytes, std::uint64_t* barrier,
                                          std::uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, "
      "[%3], %4;" ::"r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(barrier)), "l"(policy)
      : "memory");
}

/// The same for the box of a five-dimensional tensor that starts at (0, 0, 0, `fourth`, `fifth`).
__device__ __forceinline__ void copy_box(void* to, const CUtensorMap* map, int fourth, int fifth,
                                         std::uint64_t* barrier, std::uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cta.global.tile.mbarrier::complete_tx::bytes.L2::cache_hint [%0], "
      "[%1, {%2, %2, %2, %3, %4}], [%5], %6;" ::"r"(shared_address(to)),
      "l"(map), "r"(0), "r"(fourth), "r"(fifth), "r"(shared_address(barrier)), "l"(policy)
      : "memory");
}

/// Prefetches into L2 what `copy_bulk` is going to read.
__device__ __forceinline__ void prefetch_bulk(const void* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
}

/// The same for `copy_box`.
__device__ __forceinline__ void prefetch_box(const CUtensorMap* map, int fourth, int fifth) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global.tile [%0, {%1, %1, %1, %2, %3}];" ::"l"(map),
               "r"(0), "r"(fourth), "r"(fifth)
               : "memory");
}

/// Writes to `to` in another block of the cluster, whose `barrier` counts the bytes. Both are given as this
/// block's own addresses.
__device__ __forceinline__ void send_to_block(int rank, float4* to, const float4& values,
                                              std::uint64_t* barrier) {
  asm volatile(
      "{ .reg .b32 to, signal;\n"
      "  mapa.shared::cluster.u32 to, %0, %2;\n"
      "  mapa.shared::cluster.u32 signal, %1, %2;\n"
      "  st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [to], {%3, %4, %5, %6}, [signal]; "
      "}" ::"r"(shared_address(to)),
      "r"(shared_address(barrier)), "r"(rank), "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w)
      : "memory");
}

__device__ __forceinline__ void send_to_block(int rank, float* to, float value, std::uint64_t* barrier) {
  asm volatile(
      "{ .reg .b32 to, signal;\n"
      "  mapa.shared::cluster.u32 to, %0, %2;\n"
      "  mapa.shared::cluster.u32 signal, %1, %2;\n"
      "  st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [to], %3, [signal]; }" ::"r"(
          shared_address(to)),
      "r"(shared_address(barrier)), "r"(rank), "f"(value)
      : "memory");
}

/// Arrives at the barrier that another block of the cluster has where this one has `barrier`.
__device__ __forceinline__ void arrive_in_block(int rank, std::uint64_t* barrier) {
  asm volatile(
      "{ .reg .b32 signal;\n"
      "  mapa.shared::cluster.u32 signal, %0, %1;\n"
      "  mbarrier.arrive.shared::cluster.b64 _, [signal]; }" ::"r"(shared_address(barrier)),
      "r"(rank)
      : "memory");
}

__device__ __forceinline__ void prefetch_tensor_map(const CUtensorMap* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

}  // namespace garfish::detail::gpu
