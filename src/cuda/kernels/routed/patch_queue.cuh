#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/kernels/routed/params.hpp"
#include "cuda/kernels/shared_memory.cuh"

namespace garfish::detail::gpu {

/// One warp's place in the queue through which the scheduler hands out patches. It runs ahead of the loaders,
/// and they ahead of the consumers, so no warp waits for global memory to learn what comes next.
class PatchQueue {
 public:
  __device__ __forceinline__ PatchQueue(const SharedMemory& shared, const QueueLayout& layout)
      : shared_(shared), layout_(layout) {}

  /// One thread calls this, before the block's first barrier. Only consumers arrive at `empty`, since they
  /// cannot finish a patch before the loaders have.
  __device__ __forceinline__ void initialize(int consumer_warps) const {
#pragma unroll
    for (int entry = 0; entry < queue_entries; ++entry) {
      ptx::mbarrier_init(&head().filled[entry], warp_lanes);
      ptx::mbarrier_init(&head().empty[entry], consumer_warps * shared_.layout().arriving_lanes);
    }
  }

  [[nodiscard]] __device__ __forceinline__ QueueHead& head() const {
    return *reinterpret_cast<QueueHead*>(shared_.at(layout_.offset));
  }
  [[nodiscard]] __device__ __forceinline__ RoutedPatch& patch() const {
    return *reinterpret_cast<RoutedPatch*>(entry());
  }
  /// The patch's `ChannelEpilogue`s, a channel pair in each `float4`. They arrive with the patch's first
  /// stage of weights.
  [[nodiscard]] __device__ __forceinline__ float4* epilogue_pairs() const {
    return reinterpret_cast<float4*>(entry() + sizeof(RoutedPatch));
  }
  /// The row of x for each of the patch's rows.
  [[nodiscard]] __device__ __forceinline__ int* sources() const {
    return reinterpret_cast<int*>(entry() + layout_.sources_offset);
  }

  /// The scheduler's whole warp calls this, and writes the entry in `fill`.
  template <class Fill>
  __device__ __forceinline__ void push(const Fill& fill) {
    wait_for_phase(&head().empty[count_ % queue_entries], (count_ / queue_entries + 1) % 2);
    fill();
    ptx::mbarrier_arrive(&head().filled[count_ % queue_entries]);
    ++count_;
  }

  /// Calls `function` for each patch, and returns the entry that ends the queue.
  template <class Function>
  __device__ __forceinline__ RoutedPatch for_each(const Function& function) {
#pragma unroll 1
    for (;; ++count_) {
      wait_for_phase(&head().filled[count_ % queue_entries], count_ / queue_entries % 2);
      const RoutedPatch next = patch();
      if (next.rows.count == 0) return next;
      function(next);
    }
  }

  /// A consumer warp calls this once it has stored its part of the patch.
  __device__ __forceinline__ void release() const {
    __syncwarp();
    if (shared_.arrives()) ptx::mbarrier_arrive(&head().empty[count_ % queue_entries]);
  }

 private:
  [[nodiscard]] __device__ __forceinline__ std::byte* entry() const {
    return shared_.at(layout_.offset + int{sizeof(QueueHead)} +
                      static_cast<int>(count_ % queue_entries) * layout_.entry_bytes);
  }

  const SharedMemory& shared_;
  const QueueLayout& layout_;
  std::uint32_t count_ = 0;
};

}  // namespace garfish::detail::gpu
