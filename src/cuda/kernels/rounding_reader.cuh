#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/kernels/conversion.cuh"
#include "cuda/kernels/tile_reader.cuh"

namespace garfish::detail::gpu {

/// A `TileReader` for `WeightType::int4_fast`, whose steps are 32 scaled weights in e4m3. They come in the
/// order of `Encoding::interleaved_fp8`. A tile has one record.
template <class Element>
class RoundingReader {
 public:
  /// Brings a channel's largest scale to between 4 and 16. No weight then overflows e4m3, and groups whose
  /// scales are 256 times smaller still get its full precision.
  static constexpr float magnifier = is_half<Element> ? 0x1p-12F : 0x1p3F;
  /// Multiplying the accumulators by this gives them the same unit as with any other reader.
  static constexpr float sum_factor = Int4::code_unit(Element::dtype) / magnifier;

  __device__ __forceinline__ void fetch(const PackedWeights& weights, const LaneOffsets& lane,
                                        TileAddress tile, int step) {
    if (step % chunk_steps == 0) chunk_.fetch(tile.data, lane, step / chunk_steps);
    if (step != 0) return;
    const std::byte* record = tile.data + Int4::tile_code_bytes;
    const float2 scales = floats_from_pair<Element>(load<std::uint32_t>(record + lane.scale_pair));
    constexpr float factor = magnifier / Int4::code_unit(DType::f16);
    scales_ = pair_from_floats<Half>(scales.x * factor, scales.y * factor);
    if (weights.zero_kind == ZeroKind::point) {
      negated_zeros_ = Convert::negated_zeros(
          load<std::uint16_t>(record + PackedLayout::record_scale_bytes + lane.byte_pair));
    }
  }

  [[nodiscard]] __device__ __forceinline__ WeightFragment rounded_weights(int step) const {
    return make_fragment([&](int reg) {
      const int parity = reg % 2;
      const std::uint32_t codes = *chunk_.words_of<Int4>(2 * step + reg / 2) & 0x0F0F0F0FU << 4 * parity;
      return fp8_from_pairs(scaled(__byte_perm(codes, 0, 0x4140), parity),
                            scaled(__byte_perm(codes, 0, 0x4342), parity));
    });
  }

 private:
  /// Whatever the activation type is, weights pass through f16, since no instruction rounds bf16 to e4m3.
  using Convert = Conversion<Int4, Half>;
  static constexpr int chunk_steps = Int4::chunk_steps / 2;

  [[nodiscard]] __device__ __forceinline__ std::uint32_t scaled(std::uint32_t tiny_codes, int parity) const {
    const std::uint32_t levels = pair_fma<Half>(tiny_codes, pair_broadcast(Convert::magnifiers, parity),
                                                pair_broadcast(negated_zeros_, parity));
    return pair_multiply<Half>(levels, pair_broadcast(scales_, parity));
  }

  Chunk chunk_;
  std::uint32_t negated_zeros_ = Convert::negated_middles;
  std::uint32_t scales_ = 0;
};

}  // namespace garfish::detail::gpu
