#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "core/host_device.hpp"
#include "formats/tile.hpp"
#include "garfish/linear.hpp"

namespace garfish::detail {

/// What every back end does to a channel's sum: output = sum * factor * alpha + bias.
struct ChannelEpilogue {
  float factor;  ///< A power of two that undoes the rebasing of the scales and the unit of the codes.
  float bias;

  /// The factor is applied alone, being exact: its product with alpha could leave the range of a float.
  GARFISH_HOST_DEVICE float operator()(float sum, float alpha) const {
    return std::fma(sum * factor, alpha, bias);
  }
};

/// Where things are in a packed buffer. Its sections are:
///
///  - Tiles, as [input tile][channel tile], so that any run of channels at one depth is a single copy.
///    A tile is its codes, then a record for each group that it touches: 16 scales in the activation type,
///    then 16 one-byte zero points or 16 offsets, if the scheme has them. Codes past K may mean anything. The
///    sum over a channel is of activation * ((code - zero) * code_unit * scale + offset).
///    Dense weights are instead one row-major matrix, padded with zeros to whole tiles, as cuBLASLt reads it.
///  - A `ChannelEpilogue` for each channel, padded to whole tiles.
///  - The pre-scale in f32, if there is one.
///  - The scales and offsets as they were given, if the records cannot hold them exactly. Only unpacking
///    reads these.
///  - A dense layer's bias once more, in the activation type, as cuBLASLt reads it.
struct PackedLayout {
  static constexpr int record_scale_bytes = tile_channels * 2;

  LayerSpec spec;
  int channel_tiles = 0;
  int input_tiles = 0;
  int tile_code_bytes = 0;
  int tile_records = 0;
  int record_bytes = 0;
  int tile_bytes = 0;
  bool keeps_given_scales = false;
  std::int64_t channel_tile_stride = 0;
  std::int64_t input_tile_stride = 0;
  std::int64_t epilogue_offset = 0;
  std::int64_t pre_scale_offset = 0;
  std::int64_t given_scales_offset = 0;
  std::int64_t given_offsets_offset = 0;
  std::int64_t dense_bias_offset = 0;
  std::int64_t size = 0;

  /// Throws if the spec is invalid.
  explicit PackedLayout(const LayerSpec& layer);

  [[nodiscard]] constexpr std::int64_t tile_count() const {
    return std::int64_t{channel_tiles} * input_tiles;
  }
  [[nodiscard]] constexpr int padded_channels() const { return channel_tiles * tile_channels; }
  [[nodiscard]] constexpr int padded_inputs() const { return input_tiles * tile_inputs; }
  /// Inputs of a tile that one record covers.
  [[nodiscard]] constexpr int record_inputs() const { return tile_inputs / tile_records; }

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

  /// Null if the layer has none.
  [[nodiscard]] const float* pre_scale(const std::byte* packed) const {
    if (!spec.has_pre_scale) return nullptr;
    return reinterpret_cast<const float*>(packed + pre_scale_offset);
  }
};

}  // namespace garfish::detail
