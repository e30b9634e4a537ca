#include "cuda/tensor_map.hpp"

#include <array>

#include "core/errors.hpp"
#include "cuda/runtime.hpp"

namespace garfish::detail::gpu {

TensorMapEncoder::TensorMapEncoder() {
  static const auto function = GARFISH_DRIVER_FUNCTION(cuTensorMapEncodeTiled);
  encode_ = function;
}

CUtensorMap TensorMapEncoder::activations(const ProductParams& params) const {
  const Activations& x = params.x;
  const Dimension tokens{x.tokens, x.stride_bytes, params.schedule.block_tokens};
  if (!x.copies_whole_stages)
    return encode(x.data, std::array{Dimension{x.row_bytes, 1, box_row_bytes}, tokens});
  const Dimension bytes{box_row_bytes, 1, box_row_bytes};
  const Dimension boxes{x.row_bytes / box_row_bytes, box_row_bytes,
                        params.shared.activations.stage_bytes / params.shared.box_bytes};
  return encode(x.data, std::array{bytes, tokens, boxes});
}

CUtensorMap TensorMapEncoder::row_major_weights(const PackedLayout& layout, const std::byte* packed,
                                                int tiles, std::int64_t last_offset) const {
  const std::int64_t row_bytes = layout.input_tiles * layout.input_tile_stride;
  const Dimension bytes{box_row_bytes, 1, box_row_bytes};
  const Dimension channel_pairs{tile_channels / 2, layout.pair_stride, tile_channels / 2};
  const Dimension parity{2, layout.parity_stride, 2};
  const Dimension boxes{(last_offset + row_bytes) / box_row_bytes, box_row_bytes,
                        layout.spec.scheme.weight_bits() / 8};
  const Dimension channel_tiles{layout.channel_tiles, layout.channel_tile_stride, tiles};
  return encode(packed, std::array{bytes, channel_pairs, parity, boxes, channel_tiles});
}

CUtensorMap TensorMapEncoder::encode(const void* data, std::span<const Dimension> dimensions) const {
  constexpr std::array<cuuint32_t, 5> every_element{1, 1, 1, 1, 1};
  std::array<cuuint64_t, 5> sizes{};
  std::array<cuuint64_t, 5> strides{};
  std::array<cuuint32_t, 5> box_sizes{};
  for (std::size_t index = 0; index < dimensions.size(); ++index) {
    sizes[index] = dimensions[index].size;
    strides[index] = dimensions[index].stride_bytes;
    box_sizes[index] = dimensions[index].box_size;
  }
  CUtensorMap map{};
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): maps also serve stores, but this one is only read.
  void* address = const_cast<void*>(data);
  const CUresult status = encode_(
      &map, CU_TENSOR_MAP_DATA_TYPE_UINT8, static_cast<cuuint32_t>(dimensions.size()), address, sizes.data(),
      &strides[1], box_sizes.data(), every_element.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
      CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    fail(ErrorCode::device, "cannot describe a matrix to the GPU's TMA unit: driver error ",
         static_cast<int>(status));
  }
  return map;
}

}  // namespace garfish::detail::gpu
