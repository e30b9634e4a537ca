#include "cuda/tensor_map.hpp"

#include <array>

#include "core/errors.hpp"
#include "cuda/runtime.hpp"

namespace garfish::detail::gpu {

TensorMapEncoder::TensorMapEncoder() {
  static const auto function = GARFISH_DRIVER_FUNCTION(cuTensorMapEncodeTiled);
  encode_ = function;
}

CUtensorMap TensorMapEncoder::activations(const Activations& x, int box_tokens) const {
  return encode(
      x.data, std::array{Dimension{x.inputs, 2, box_inputs}, Dimension{x.tokens, x.stride * 2, box_tokens}});
}

CUtensorMap TensorMapEncoder::dense_weights(const PackedLayout& layout, const std::byte* packed) const {
  const std::int64_t row_bytes = layout.channel_tile_stride / tile_channels;
  const Dimension inputs{box_inputs, 2, box_inputs};
  const Dimension channel_pairs{layout.padded_channels() / 2, 2 * row_bytes, tile_channels / 2};
  const Dimension parity{2, row_bytes, 2};
  const Dimension boxes{layout.input_tiles * tile_boxes, box_row_bytes, tile_boxes};
  return encode(packed, std::array{inputs, channel_pairs, parity, boxes});
}

CUtensorMap TensorMapEncoder::encode(const void* data, std::span<const Dimension> dimensions) const {
  constexpr std::array<cuuint32_t, 4> every_element{1, 1, 1, 1};
  std::array<cuuint64_t, 4> sizes{};
  std::array<cuuint64_t, 4> strides{};
  std::array<cuuint32_t, 4> box_sizes{};
  for (std::size_t index = 0; index < dimensions.size(); ++index) {
    sizes[index] = dimensions[index].size;
    strides[index] = dimensions[index].stride_bytes;
    box_sizes[index] = dimensions[index].box_size;
  }
  CUtensorMap map{};
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): maps also serve stores, but this one is only read.
  void* address = const_cast<void*>(data);
  const CUresult status = encode_(
      &map, CU_TENSOR_MAP_DATA_TYPE_UINT16, static_cast<cuuint32_t>(dimensions.size()), address, sizes.data(),
      &strides[1], box_sizes.data(), every_element.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
      CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    fail(ErrorCode::device, "cannot describe a matrix to the GPU's copy engine: driver error ",
         static_cast<int>(status));
  }
  return map;
}

}  // namespace garfish::detail::gpu
