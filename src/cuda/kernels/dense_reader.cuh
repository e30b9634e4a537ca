#pragma once

#include "cuda/kernels/shared_memory.cuh"
#include "cuda/kernels/tile_reader.cuh"
#include "formats/row_major.hpp"

namespace garfish::detail::gpu {

/// A dense tile lies in swizzled boxes as activations do, with a row for each even channel and then one for
/// each odd channel. That is the order of a fragment's rows.
template <class Element, RecordKind Records>
class TileReader<Dense, Element, Records> {
 public:
  /// Loads nothing. A step is fetched while `wgmma` may still be reading the registers that its fragment will
  /// have, and the compiler does not guard those.
  __device__ __forceinline__ void fetch(const PackedWeights& /*weights*/, const LaneOffsets& /*lane*/,
                                        const std::byte* tile, int step) {
    if (step > 0) return;
    const int row = lane_index() % tile_channels;
    first_step_ = swizzled(shared_address(tile) + row * box_row_bytes + lane_index() / tile_channels * 16);
  }

  [[nodiscard]] __device__ __forceinline__ WeightFragment rounded_weights(int step) const {
    WeightFragment fragment{};
    load_step(fragment, (first_step_ ^ step % box_steps * step_inputs * 2) +
                            step / box_steps * tile_channels * box_row_bytes);
    return fragment;
  }

 private:
  std::uint32_t first_step_ = 0;
};

}  // namespace garfish::detail::gpu
