#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "cuda/kernels/patch.cuh"
#include "cuda/kernels/shared_memory.cuh"
#include "cuda/kernels/tile_reader.cuh"

namespace garfish::detail::gpu {

/// One warp's place in the ring of stages that loaders fill and consumers drain.
class Ring {
 public:
  __device__ __forceinline__ explicit Ring(const SharedMemory& shared) : shared_(shared) {}

  [[nodiscard]] __device__ __forceinline__ const SharedMemory& shared() const { return shared_; }
  [[nodiscard]] __device__ __forceinline__ std::uint64_t* weights_barrier() const {
    return &shared_.barriers().weights_landed[stage_];
  }
  [[nodiscard]] __device__ __forceinline__ std::uint64_t* activations_barrier() const {
    return &shared_.barriers().activations_landed[stage_];
  }
  [[nodiscard]] __device__ __forceinline__ std::uint64_t* empty_barrier() const {
    return &shared_.barriers().empty[stage_];
  }
  [[nodiscard]] __device__ __forceinline__ std::uint64_t* previous_empty_barrier() const {
    return &shared_.barriers().empty[(stage_ == 0 ? shared_.layout().stages : stage_) - 1];
  }
  [[nodiscard]] __device__ __forceinline__ std::byte* activations(int depth) const {
    return shared_.part_of(shared_.layout().activations, stage_, depth);
  }
  [[nodiscard]] __device__ __forceinline__ std::byte* weights(int depth) const {
    return shared_.part_of(shared_.layout().weights, stage_, depth);
  }
  [[nodiscard]] __device__ __forceinline__ std::byte* tile_scales(int depth) const {
    return shared_.part_of(shared_.layout().tile_scales, stage_, depth);
  }
  [[nodiscard]] __device__ __forceinline__ std::byte* input_factors(int depth) const {
    return shared_.part_of(shared_.layout().input_factors, stage_, depth);
  }
  /// A channel tile of the patch.
  [[nodiscard]] __device__ __forceinline__ TileAddress tile(const PackedWeights& packed, int depth,
                                                            int index) const {
    return {weights(depth) + index * packed.tile_bytes,
            reinterpret_cast<const float*>(tile_scales(depth) + index * tile_scale_bytes)};
  }

  /// On the first pass over the ring, this waits for the phase before the barrier's first, which returns at
  /// once.
  __device__ __forceinline__ void wait_until_empty() const { wait_for_phase(empty_barrier(), parity_ ^ 1); }
  __device__ __forceinline__ void wait_for_weights() const { wait_for_phase(weights_barrier(), parity_); }
  __device__ __forceinline__ void wait_for_activations() const {
    wait_for_phase(activations_barrier(), parity_);
  }

  /// A consumer warp calls this after its last load from the stage.
  __device__ __forceinline__ void release() const { release(empty_barrier()); }
  __device__ __forceinline__ void release_previous() const { release(previous_empty_barrier()); }

  __device__ __forceinline__ void advance() {
    if (++stage_ == shared_.layout().stages) {
      stage_ = 0;
      parity_ ^= 1;
    }
  }

 private:
  __device__ __forceinline__ void release(std::uint64_t* barrier) const {
    // The arrival alone does not order ordinary loads before TMA's next write. Without this
    // fence, sums now and then come out wrong under load.
    if constexpr (since_hopper) ptx::fence_proxy_async(ptx::space_shared);
    __syncwarp();
    if (shared_.arrives()) ptx::mbarrier_arrive(barrier);
  }

  const SharedMemory& shared_;
  int stage_ = 0;
  std::uint32_t parity_ = 0;
};

/// Limits the stages of weights in flight. Requests beyond what keeps DRAM busy only queue up, and delay
/// everything behind them: the activations, other blocks' weights, and the end of the previous kernel.
class Throttle {
 public:
  __device__ __forceinline__ Throttle(const Ring& ring, int stages_in_flight)
      : oldest_(ring), most_(stages_in_flight) {}

  /// Returns once another stage of weights may be requested.
  __device__ __forceinline__ void admit_stage() {
    if (in_flight_ < most_) {
      ++in_flight_;
    } else {
      wait_for_oldest();
    }
  }

  __device__ __forceinline__ void wait_for_all() {
#pragma unroll 1
    for (; in_flight_ > 0; --in_flight_) wait_for_oldest();
  }

 private:
  __device__ __forceinline__ void wait_for_oldest() {
    oldest_.wait_for_weights();
    oldest_.advance();
  }

  Ring oldest_;
  int most_;
  int in_flight_ = 0;
};

/// Calls `fill(input_tiles)` for each stage of a patch, once that stage is empty.
template <class Fill>
__device__ __forceinline__ void for_each_stage(const ProductParams& params, const Patch& patch, Ring& ring,
                                               const Fill& fill) {
#pragma unroll 1
  for (int left = patch.input_tiles.count; left > 0; left -= params.schedule.stage_depth, ring.advance()) {
    ring.wait_until_empty();
    fill(std::min(left, params.schedule.stage_depth));
  }
}

}  // namespace garfish::detail::gpu
