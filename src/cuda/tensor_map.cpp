#include "cuda/tensor_map.hpp"

#include <array>

#include "core/errors.hpp"
#include "cuda/runtime.hpp"

namespace garfish::detail::gpu {

TensorMapEncoder::TensorMapEncoder() {
  static const auto function = GARFISH_DRIVER_FUNCTION(cuTensorMapEncodeTiled);
  encode_ = function;
}

CUtensorMap TensorMapEncoder::operator()(const Activations& x, int box_tokens) const {
  const std::array sizes{static_cast<cuuint64_t>(x.inputs), static_cast<cuuint64_t>(x.tokens)};
  const auto row_bytes = static_cast<cuuint64_t>(x.stride) * sizeof *x.data;
  const std::array box_sizes{cuuint32_t{box_inputs}, static_cast<cuuint32_t>(box_tokens)};
  const std::array<cuuint32_t, 2> every_element{1, 1};
  CUtensorMap map{};
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): maps also serve stores, but this one is only read.
  void* address = const_cast<std::uint16_t*>(x.data);
  const CUresult status =
      encode_(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, address, sizes.data(), &row_bytes, box_sizes.data(),
              every_element.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
              CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    fail(ErrorCode::device, "cannot describe x to the GPU's copy engine: driver error ",
         static_cast<int>(status));
  }
  return map;
}

}  // namespace garfish::detail::gpu
