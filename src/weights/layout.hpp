#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "core/elements.hpp"
#include "core/host_device.hpp"
#include "core/sizes.hpp"
#include "formats/formats.hpp"
#include "formats/input_rounding.hpp"
#include "formats/tile.hpp"
#include "garfish/linear.hpp"

namespace garfish::detail {

/// What becomes of a channel's sum: output = sum * factor * alpha + bias.
struct ChannelEpilogue {
  /// Undoes the rebasing of the scales and the unit of the codes, and applies the channel and input scales.
  float factor;
  float bias;

  /// The factor is applied alone: its product with alpha could leave the range of a float.
  GARFISH_HOST_DEVICE float operator()(float sum, float alpha) const {
#ifdef __CUDA_ARCH__
    return std::fma(sum * factor, alpha, bias);
#else
    return sum * factor * alpha + bias;  // Built without FMA instructions, `fma` would be a call into libm.
#endif
  }
};

struct LayerConstants {
  float input_scale;
  float zero;
};

/// Where things are in a packed buffer. Inputs lie by position, which is in their order if they have one.
/// Outputs lie by channel. A gated layer's channels alternate between its gate and its up projection, so that
/// one lane holds both; in other layers a channel is an output. The sections are:
///
///  - Tiles, as [input tile][channel tile], so that any run of channels at one depth is a single copy.
///    A tile is its codes, then a record for each group that it touches: 16 scales in the activation type,
///    then 16 one-byte zero points or 16 offsets, if the scheme has them. Codes of padding may mean anything
///    finite. The sum over a channel is of activation * (level * code_unit * scale + offset).
///    Dense and FP8 weights are instead one row-major matrix, padded with zeros to whole tiles. Its rows
///    lie by output, as cuBLASLt needs them, and strides lead from a channel to its row.
///  - A `ChannelEpilogue` for each channel, padded to whole tiles.
///  - The power of two that each channel's scales were multiplied by, as its exponent in an int32.
///  - If a row of FP8 has several scales, those in f32, below 2, as [input tile][channel].
///  - For cuBLASLt, the whole scales of FP8 weights in f32, and the bias in the activation type, by output.
///  - The input scale, and a zero for cuBLASLt to read.
///  - The pre-scale in f32, and again in the activation type padded with zeros, both by input.
///  - With an order, the input at each position or -1, padded to whole tiles; then each input's position.
///  - The scales and offsets as they were given, if the records cannot hold them exactly, and the channel
///    scale in f32. Only unpacking reads these.
struct PackedLayout {
  static constexpr int record_scale_bytes = tile_channels * 2;

  LayerSpec spec;
  int channel_tiles = 0;
  int input_tiles = 0;
  int tile_code_bytes = 0;
  int tile_records = 0;
  int record_scales = 1;  ///< Scales for each channel in a record.
  int record_bytes = 0;
  int tile_bytes = 0;
  bool rebases_scales = false;
  bool keeps_given_scales = false;
  float code_unit = 1;
  int largest_scale_exponent = 0;  ///< The exponent of each channel's largest scale, after rebasing.
  std::int64_t channel_tile_stride = 0;
  std::int64_t input_tile_stride = 0;
  /// For row-major weights, from an even channel's row to the next even channel's.
  std::int64_t pair_stride = 0;
  std::int64_t parity_stride = 0;  ///< From an even channel's row to that of the odd one after it.
  std::int64_t epilogue_offset = 0;
  std::int64_t rebasing_offset = 0;
  std::int64_t tile_scales_offset = 0;
  std::int64_t cublas_scales_offset = 0;
  std::int64_t cublas_bias_offset = 0;
  std::int64_t constants_offset = 0;
  std::int64_t pre_scale_offset = 0;
  std::int64_t narrow_pre_scale_offset = 0;
  std::int64_t order_offset = 0;
  std::int64_t positions_offset = 0;
  std::int64_t given_scales_offset = 0;
  std::int64_t given_offsets_offset = 0;
  std::int64_t channel_scale_offset = 0;
  std::int64_t size = 0;

  /// Throws if the spec is invalid.
  explicit PackedLayout(const LayerSpec& layer);

  [[nodiscard]] constexpr std::int64_t tile_count() const {
    return std::int64_t{channel_tiles} * input_tiles;
  }
  [[nodiscard]] constexpr int padded_channels() const { return channel_tiles * tile_channels; }
  [[nodiscard]] constexpr int padded_inputs() const { return input_tiles * tile_inputs; }
  [[nodiscard]] constexpr std::int64_t positions() const {
    return spec.order_length > 0 ? spec.order_length : spec.inputs;
  }
  [[nodiscard]] constexpr std::int64_t groups() const { return spec.scheme.group_count(positions()); }
  [[nodiscard]] constexpr bool has_tile_scales() const {
    return spec.scheme.weight_type == WeightType::fp8 && spec.scheme.group_size != Scheme::whole_row;
  }
  /// cuBLASLt takes FP8 scales as one for each channel, or for blocks as rows of this many.
  [[nodiscard]] constexpr int cublas_scale_stride() const { return round_up(input_tiles, 4); }
  /// Inputs of a tile that one record covers.
  [[nodiscard]] constexpr int record_inputs() const { return tile_inputs / tile_records; }

  /// Each is the inverse of the other. Channels that only pad the last tile map to themselves.
  [[nodiscard]] constexpr std::int64_t output_of(std::int64_t channel) const {
    return spec.gate && channel < spec.outputs ? channel % 2 * spec.y_columns() + channel / 2 : channel;
  }
  [[nodiscard]] constexpr std::int64_t channel_of(std::int64_t output) const {
    if (!spec.gate || output >= spec.outputs) return output;
    return output < spec.y_columns() ? 2 * output : 2 * (output - spec.y_columns()) + 1;
  }

  [[nodiscard]] constexpr std::int64_t tile_offset(std::int64_t channel_tile, std::int64_t input_tile) const {
    return channel_tile * channel_tile_stride + input_tile * input_tile_stride;
  }

  /// The record with the scale of this weight.
  [[nodiscard]] constexpr std::int64_t record_offset(int channel, int input) const {
    const int within_tile = tile_code_bytes + input % tile_inputs / record_inputs() * record_bytes;
    return tile_offset(channel / tile_channels, input / tile_inputs) + within_tile;
  }

  [[nodiscard]] GARFISH_HOST_DEVICE const ChannelEpilogue* epilogues(const std::byte* packed) const {
    return reinterpret_cast<const ChannelEpilogue*>(packed + epilogue_offset);
  }

  /// The weights of a dense layer.
  template <class Void>
  [[nodiscard]] MatrixView<Void> dense_matrix(Void* packed, Device device) const {
    return MatrixView<Void>(packed, spec.activation_dtype, {spec.outputs, spec.inputs}, device)
        .with_row_stride(padded_inputs());
  }

  [[nodiscard]] GARFISH_HOST_DEVICE int rebasing(const std::byte* packed, std::int64_t channel) const {
    return load<std::int32_t>(packed + rebasing_offset, channel);
  }

  [[nodiscard]] const LayerConstants* constants(const std::byte* packed) const {
    return reinterpret_cast<const LayerConstants*>(packed + constants_offset);
  }

  // Each of these is null if the layer has none.
  [[nodiscard]] ConstMatrix cublas_bias(const std::byte* packed, Device device) const {
    return {
        spec.has_bias ? packed + cublas_bias_offset : nullptr, spec.activation_dtype, {spec.outputs}, device};
  }
  [[nodiscard]] const float* tile_scales(const std::byte* packed) const {
    return has_tile_scales() ? reinterpret_cast<const float*>(packed + tile_scales_offset) : nullptr;
  }
  [[nodiscard]] const float* pre_scale(const std::byte* packed) const {
    return spec.has_pre_scale ? reinterpret_cast<const float*>(packed + pre_scale_offset) : nullptr;
  }
  [[nodiscard]] const std::int32_t* order(const std::byte* packed) const {
    return spec.order_length > 0 ? reinterpret_cast<const std::int32_t*>(packed + order_offset) : nullptr;
  }

 private:
  void lay_out_tiles();
  void lay_out_sections();
};

}  // namespace garfish::detail
