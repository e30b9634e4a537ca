#pragma once

#include <cstdint>

#include "cuda/kernels/row_major_reader.cuh"
#include "formats/integer.hpp"

namespace garfish::detail::gpu {

/// Half of a tile's inputs, as exact levels in e4m3.
struct HalfTile {
  WeightFragment steps[2];
};

/// A lane's view of one tile, as FP8 tensor cores take it. `half(0)` and `half(1)` give the weights, and
/// `scales()` the factors for the sums of its even and its odd channel. It takes no `LaneOffsets`, since the
/// widest loops have no registers for them.
template <class Format, class Element>
class Fp8Reader;

template <class Element>
class Fp8Reader<Fp8, Element> {
 public:
  __device__ __forceinline__ Fp8Reader(const PackedWeights& weights, TileAddress tile)
      : rows_(tile.data), scales_(fp8_scales(weights, tile)) {}

  [[nodiscard]] __device__ __forceinline__ HalfTile half(int index) const {
    return {{rows_.fragment(2 * index), rows_.fragment(2 * index + 1)}};
  }
  [[nodiscard]] __device__ __forceinline__ float2 scales() const { return scales_; }

 private:
  SwizzledTile rows_;
  float2 scales_;
};

/// An e4m3 whose bits are a number n below 16 has the value n * 2^-9, so a level converts as just a sign bit
/// and a magnitude. One mask extracts a channel's four codes from a word, and the row pass interleaves the
/// activations to match that order.
template <class Element>
class Fp8Reader<Int4, Element> {
 public:
  __device__ __forceinline__ Fp8Reader(const PackedWeights& weights, TileAddress tile)
      : codes_(shared_address(tile.data) + lane_index() * chunk_words * 4) {
    const std::byte* record = tile.data + Int4::tile_code_bytes;
    scales_ = load<std::uint32_t>(record + lane_index() / 4 * 4);
    if (weights.zero_kind == ZeroKind::point)
      points_ = load<std::uint16_t>(record + PackedLayout::record_scale_bytes + lane_index() / 4 * 2);
  }

  [[nodiscard]] __device__ __forceinline__ HalfTile half(int index) const {
    const auto words = load<uint4>(__cvta_shared_to_generic(codes_ + index * chunk_bytes));
    return {{levels(words.x, words.y), levels(words.z, words.w)}};
  }

  [[nodiscard]] __device__ __forceinline__ float2 scales() const {
    constexpr float magnifier = Int4::code_unit(Element::dtype) * 0x1p9F;
    const float2 scales = floats_from_pair<Element>(scales_);
    return {scales.x * magnifier, scales.y * magnifier};
  }

 private:
  [[nodiscard]] __device__ __forceinline__ WeightFragment levels(std::uint32_t first,
                                                                 std::uint32_t second) const {
    return make_fragment([&](int reg) {
      const std::uint32_t zeros = __byte_perm(points_, 0, reg % 2 * 0x1111);
      const std::uint32_t codes = (reg < 2 ? first : second) >> reg % 2 * 4 & 0x0F0F0F0F;
      const std::uint32_t is_negative = zeros + 0x7F7F7F7F - codes;
      return and_or(is_negative, 0x80808080, __vabsdiffu4(codes, zeros));
    });
  }

  std::uint32_t codes_;
  std::uint32_t scales_ = 0;
  std::uint32_t points_ = Int4::middle_code * 0x0101;
};

}  // namespace garfish::detail::gpu
