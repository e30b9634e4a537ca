#pragma once

#include <cstdint>

#include "cuda/kernels/shared_memory.cuh"
#include "cuda/kernels/tile_reader.cuh"
#include "formats/row_major.hpp"

// A row-major tile lies in swizzled boxes as activations do, with a row for each even channel and then one
// for each odd channel. That is the order of a fragment's rows.

namespace garfish::detail::gpu {

/// Reads a tile with `ldmatrix`, 32 bytes of each row at a time. That is one step of the tensor cores,
/// whatever the type.
class SwizzledTile {
 public:
  SwizzledTile() = default;
  __device__ __forceinline__ explicit SwizzledTile(const std::byte* tile)
      : first_step_(swizzled(shared_address(tile) + lane_index() % tile_channels * box_row_bytes +
                             lane_index() / tile_channels * 16)) {}

  [[nodiscard]] __device__ __forceinline__ WeightFragment fragment(int step) const {
    WeightFragment weights{};
    load_step(weights, (first_step_ ^ step % box_steps * step_bytes) +
                           step / box_steps * tile_channels * box_row_bytes);
    return weights;
  }

 private:
  std::uint32_t first_step_ = 0;
};

/// The scales of a lane's even and odd channel, or 1 if the layer has no tile scales.
__device__ __forceinline__ float2 fp8_scales(const PackedWeights& weights, TileAddress tile) {
  return weights.scale_bytes > 0 ? load<float2>(tile.scales, lane_index() / 4) : float2{1, 1};
}

template <class Element, RecordKind Records>
class TileReader<Dense, Element, Records> {
 public:
  /// This must not load the fragment. A step is fetched while `wgmma` may still be reading the registers that
  /// the fragment will get, and the compiler does not protect those.
  __device__ __forceinline__ void fetch(const PackedWeights& /*weights*/, const LaneOffsets& /*lane*/,
                                        TileAddress tile, int step) {
    if (step == 0) tile_ = SwizzledTile(tile.data);
  }

  [[nodiscard]] __device__ __forceinline__ WeightFragment rounded_weights(int step) const {
    return tile_.fragment(step);
  }

 private:
  SwizzledTile tile_;
};

/// Converts e4m3 by moving its bits so that its exponent becomes the low bits of a 16-bit float's exponent.
/// That keeps the value up to a power of two, for which the scale compensates.
template <class Element, RecordKind Records>
class TileReader<Fp8, Element, Records> {
 public:
  __device__ __forceinline__ void fetch(const PackedWeights& weights, const LaneOffsets& /*lane*/,
                                        TileAddress tile, int step) {
    if (step > 0) return;
    first_step_ =
        swizzled(shared_address(tile.data) + lane_index() / 4 * box_row_bytes) + lane_index() % 4 * 2;
    constexpr float magnifier = is_half<Element> ? 0x1p8F : 0x1p120F;
    const float2 scales = fp8_scales(weights, tile);
    scales_ = pair_from_floats<Element>(scales.x * magnifier, scales.y * magnifier);
  }

  [[nodiscard]] __device__ __forceinline__ WeightFragment rounded_weights(int step) const {
    const std::uint32_t even_channel = first_step_ ^ step * step_inputs;
    const auto tiny_codes = [even_channel](int reg) {
      const std::uint32_t codes = load_shared_16(even_channel + reg % 2 * 8 * box_row_bytes + reg / 2 * 8);
      const std::uint32_t sign_extended = permute_bytes(codes, 0, 0x9180);
      return is_half<Element> ? sign_extended << 7 & 0xBF80BF80 : sign_extended << 4 & 0x87F087F0;
    };
    return multiply<Element>(make_fragment(tiny_codes), scales_);
  }

 private:
  std::uint32_t first_step_ = 0;
  std::uint32_t scales_ = 0;
};

}  // namespace garfish::detail::gpu
