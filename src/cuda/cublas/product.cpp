#include "cuda/cublas/product.hpp"

#include "cuda/cublas/library.hpp"

namespace garfish::detail::gpu {
namespace {

/// With block scales, cuBLASLt 13.1 also offers tiles of 64 tokens. 256 x 64 gives wrong sums, and 128 x 64
/// does so in some runs only, so that checking a candidate cannot rule it out.
constexpr int safe_block_tile = CUBLASLT_MATMUL_TILE_128x128;

cublasLtMatrixLayoutOpaque_t row_major(DType dtype, std::int64_t rows, std::int64_t columns,
                                       std::int64_t stride) {
  cublasLtMatrixLayoutOpaque_t layout{};
  check(cublas().init_layout(&layout, sizeof layout, CublasProduct::data_type(dtype), columns, rows, stride),
        "describe a matrix");
  return layout;
}

int setting_of(const cublasLtMatmulAlgo_t& algorithm, cublasLtMatmulAlgoConfigAttributes_t attribute) {
  int value = 0;
  std::size_t written = 0;
  check(cublas().get_setting(&algorithm, attribute, &value, sizeof value, &written), "describe an algorithm");
  return value;
}

}  // namespace

/// NVIDIA's defect 6580689, in every cuBLAS from 12.6.3 until CUDA 13.4 Update 1: algorithm 66 is wrong if
/// the split leaves a remainder while each part is a whole number of stages.
bool splits_wrongly(int algorithm, int split, std::int64_t inputs) {
  constexpr int smallest_stage = 32;  // It divides that algorithm's other stages.
  if (algorithm != 66 || split == 0) return false;
  // A negative split leaves the number of parts to cuBLASLt. Whole stages then leave no small remainder.
  if (split < 0) return inputs % (2 * smallest_stage) != 0;
  return inputs % split != 0 && inputs / split % smallest_stage == 0;
}

template <class Value>
void CublasProduct::set(cublasLtMatmulDescAttributes_t attribute, Value value) {
  check(cublas().set_operation(&operation_, attribute, &value, sizeof value), "describe a product");
}

CublasProduct::CublasProduct(cublasLtHandle_t handle, const DenseShape& shape)
    : handle_(handle),
      shape_(shape),
      weights_(row_major(shape.input_dtype, shape.outputs, shape.inputs, shape.weights_stride)),
      x_(row_major(shape.input_dtype, shape.tokens, shape.inputs, shape.x_stride)),
      y_(row_major(shape.output_dtype, shape.tokens, shape.outputs, shape.y_stride)) {
  check(cublas().init_operation(&operation_, sizeof operation_, compute_type(shape), CUDA_R_32F),
        "describe a product");
  set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
  if (shape.has_bias) set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
  if (shape.has_bias && shape.input_dtype == DType::e4m3)
    set(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, data_type(shape.output_dtype));
  if (shape.has_device_alpha) set(CUBLASLT_MATMUL_DESC_POINTER_MODE, CUBLASLT_POINTER_MODE_DEVICE);
  if (shape.scaling == Scaling::rows) {
    set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F);
    set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F);
  } else if (shape.scaling == Scaling::blocks) {
    set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F);
    set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F);
  }
  // Choosing an algorithm reads no scales, but wants to see aligned addresses.
  alignas(cublas_alignment) static const float stand_in = 1;
  set_scales(&stand_in, &stand_in);
}

void CublasProduct::set_scales(const void* weights, const void* x) {
  if (shape_.scaling == Scaling::none) return;
  set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, weights);
  if (shape_.scaling != Scaling::tensor) set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, x);
}

cudaDataType CublasProduct::data_type(DType dtype) {
  if (dtype == DType::f32) return CUDA_R_32F;
  if (dtype == DType::e4m3) return CUDA_R_8F_E4M3;
  return dtype == DType::f16 ? CUDA_R_16F : CUDA_R_16BF;
}

cublasComputeType_t CublasProduct::compute_type(const DenseShape& shape) {
  return shape.allows_tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
}

std::uint32_t CublasProduct::reduction_schemes(const DenseShape& shape) {
  return shape.output_dtype == DType::f32 ? CUBLASLT_REDUCTION_SCHEME_MASK
                                          : CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
}

std::uint64_t CublasProduct::inexact_numerics(const DenseShape& shape) {
  constexpr std::uint64_t narrow_sums = CUBLASLT_NUMERICAL_IMPL_FLAGS_ACCUMULATOR_16F;
  if (shape.input_dtype != DType::f32) return narrow_sums;
  return narrow_sums | CUBLASLT_NUMERICAL_IMPL_FLAGS_INPUT_16F | CUBLASLT_NUMERICAL_IMPL_FLAGS_INPUT_16BF |
         (shape.allows_tf32 ? 0 : CUBLASLT_NUMERICAL_IMPL_FLAGS_INPUT_TF32);
}

std::span<cublasLtMatmulHeuristicResult_t> CublasProduct::suggest(
    std::span<cublasLtMatmulHeuristicResult_t> results) {
  cublasLtMatmulPreferenceOpaque_t preference{};
  check(cublas().init_preference(&preference, sizeof preference), "describe a search");
  const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    check(cublas().set_preference(&preference, attribute, &value, sizeof value), "describe a search");
  };
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, std::uint64_t{shape_.workspace_size});
  prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, reduction_schemes(shape_));
  prefer(CUBLASLT_MATMUL_PREF_IMPL_MASK, ~inexact_numerics(shape_));
  for (const auto operand :
       {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
    prefer(operand, cublas_alignment);
  }
  int found = 0;
  const cublasStatus_t status =
      cublas().heuristic(handle_, &operation_, &weights_, &x_, &y_, &y_, &preference,
                         static_cast<int>(results.size()), results.data(), &found);
  if (status == CUBLAS_STATUS_NOT_SUPPORTED) return {};
  check(status, "choose an algorithm");
  results = results.first(static_cast<std::size_t>(found));
  for (cublasLtMatmulHeuristicResult_t& result : results) {
    if (!follows_scales(result.algo)) give_safe_tile(result.algo);
  }
  return results;
}

bool CublasProduct::follows_scales(const cublasLtMatmulAlgo_t& algorithm) const {
  return shape_.scaling != Scaling::blocks ||
         setting_of(algorithm, CUBLASLT_ALGO_CONFIG_TILE_ID) == safe_block_tile;
}

/// Changes the algorithm's tile to `safe_block_tile`. Each tile exists with only some custom options, so this
/// tries them in turn, and leaves the algorithm as it is if none fits.
void CublasProduct::give_safe_tile(cublasLtMatmulAlgo_t& algorithm) {
  constexpr int options = 8;
  cublasLtMatmulAlgo_t changed = algorithm;
  const auto change = [&](cublasLtMatmulAlgoConfigAttributes_t attribute, int value) {
    return cublas().set_setting(&changed, attribute, &value, sizeof value) == CUBLAS_STATUS_SUCCESS;
  };
  if (!change(CUBLASLT_ALGO_CONFIG_TILE_ID, safe_block_tile)) return;
  for (int option = 0; option < options; ++option) {
    if (change(CUBLASLT_ALGO_CONFIG_CUSTOM_OPTION, option) && accepts(changed)) {
      algorithm = changed;
      return;
    }
  }
}

bool CublasProduct::accepts(const cublasLtMatmulAlgo_t& algorithm) {
  cublasLtMatmulHeuristicResult_t result{};
  return follows_scales(algorithm) &&
         !splits_wrongly(setting_of(algorithm, CUBLASLT_ALGO_CONFIG_ID),
                         setting_of(algorithm, CUBLASLT_ALGO_CONFIG_SPLITK_NUM), shape_.inputs) &&
         cublas().check_algorithm(handle_, &operation_, &weights_, &x_, &y_, &y_, &algorithm, &result) ==
             CUBLAS_STATUS_SUCCESS &&
         result.workspaceSize <= shape_.workspace_size;
}

void CublasProduct::enqueue(const cublasLtMatmulAlgo_t& algorithm, const DenseOperands& operands,
                            Stream stream) {
  const float zero = 0;
  if (shape_.has_bias) set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, operands.bias);
  set_scales(operands.weight_scales, operands.x_scales);
  const float* alpha = shape_.has_device_alpha ? operands.device_alpha : &operands.alpha;
  const float* beta = shape_.has_device_alpha ? operands.device_zero : &zero;
  check(cublas().matmul(handle_, &operation_, alpha, operands.weights, &weights_, operands.x, &x_, beta,
                        operands.y, &y_, operands.y, &y_, &algorithm, operands.workspace,
                        shape_.workspace_size, stream),
        "multiply");
}

}  // namespace garfish::detail::gpu
