#include "cuda/cublas_lt.hpp"

#include <string_view>

#include "core/errors.hpp"
#include "cuda/shared_library.hpp"

namespace garfish::detail::gpu {
namespace {

#define GARFISH_FIND(function) library.find<decltype(function)>(#function)

/// The `_internal` functions are what the header's own inline wrappers call, to fill a descriptor in place.
struct Functions {
  SharedLibrary library{concat("libcublasLt.so.", CUBLAS_VER_MAJOR).c_str()};
  decltype(&cublasLtGetVersion) version = GARFISH_FIND(cublasLtGetVersion);
  decltype(&cublasLtGetStatusString) status_string = GARFISH_FIND(cublasLtGetStatusString);
  decltype(&cublasLtCreate) create = GARFISH_FIND(cublasLtCreate);
  decltype(&cublasLtDestroy) destroy = GARFISH_FIND(cublasLtDestroy);
  decltype(&cublasLtMatmulDescInit_internal) init_operation = GARFISH_FIND(cublasLtMatmulDescInit_internal);
  decltype(&cublasLtMatmulDescSetAttribute) set_operation = GARFISH_FIND(cublasLtMatmulDescSetAttribute);
  decltype(&cublasLtMatrixLayoutInit_internal) init_layout = GARFISH_FIND(cublasLtMatrixLayoutInit_internal);
  decltype(&cublasLtMatmulPreferenceInit_internal) init_preference =
      GARFISH_FIND(cublasLtMatmulPreferenceInit_internal);
  decltype(&cublasLtMatmulPreferenceSetAttribute) set_preference =
      GARFISH_FIND(cublasLtMatmulPreferenceSetAttribute);
  decltype(&cublasLtMatmulAlgoGetHeuristic) heuristic = GARFISH_FIND(cublasLtMatmulAlgoGetHeuristic);
  decltype(&cublasLtMatmul) matmul = GARFISH_FIND(cublasLtMatmul);
};

#undef GARFISH_FIND

const Functions& functions() {
  static const Functions loaded;
  return loaded;
}

void check(cublasStatus_t status, std::string_view action) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  fail(status == CUBLAS_STATUS_ALLOC_FAILED ? ErrorCode::out_of_memory : ErrorCode::device,
       "cuBLASLt cannot ", action, ": ", functions().status_string(status));
}

cublasLtMatrixLayoutOpaque_t row_major(DType dtype, std::int64_t rows, std::int64_t columns,
                                       std::int64_t stride) {
  const cudaDataType half_type = dtype == DType::f16 ? CUDA_R_16F : CUDA_R_16BF;
  cublasLtMatrixLayoutOpaque_t layout{};
  check(functions().init_layout(&layout, sizeof layout, dtype == DType::f32 ? CUDA_R_32F : half_type, columns,
                                rows, stride),
        "describe a matrix");
  return layout;
}

/// cuBLASLt is column-major, so it sees every matrix transposed, and computes transpose(y) = W *
/// transpose(x).
struct Descriptors {
  explicit Descriptors(const DenseShape& shape)
      : weights(row_major(shape.input_dtype, shape.outputs, shape.inputs, shape.weights_stride)),
        x(row_major(shape.input_dtype, shape.tokens, shape.inputs, shape.x_stride)),
        y(row_major(shape.output_dtype, shape.tokens, shape.outputs, shape.y_stride)) {
    const cublasOperation_t transpose = CUBLAS_OP_T;
    check(functions().init_operation(&operation, sizeof operation, CUBLAS_COMPUTE_32F, CUDA_R_32F),
          "describe a product");
    check(functions().set_operation(&operation, CUBLASLT_MATMUL_DESC_TRANSA, &transpose, sizeof transpose),
          "describe a product");
  }

  cublasLtMatmulDescOpaque_t operation{};
  cublasLtMatrixLayoutOpaque_t weights;
  cublasLtMatrixLayoutOpaque_t x;
  cublasLtMatrixLayoutOpaque_t y;
};

}  // namespace

CublasLt::CublasLt() {
  check(functions().create(&handle_), "start");
}

CublasLt::~CublasLt() {
  functions().destroy(handle_);
}

std::size_t CublasLt::version() {
  return functions().version();
}

cublasLtMatmulAlgo_t CublasLt::choose(const DenseShape& shape, std::size_t workspace_size) const {
  cublasLtMatmulPreferenceOpaque_t preference{};
  check(functions().init_preference(&preference, sizeof preference), "describe a search");
  const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    check(functions().set_preference(&preference, attribute, &value, sizeof value), "describe a search");
  };
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, std::uint64_t{workspace_size});
  prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, std::uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  for (const auto operand :
       {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
    prefer(operand, std::uint32_t{16});
  }

  Descriptors described(shape);
  cublasLtMatmulHeuristicResult_t result{};
  int found = 0;
  check(functions().heuristic(handle_, &described.operation, &described.weights, &described.x, &described.y,
                              &described.y, &preference, 1, &result, &found),
        "choose an algorithm");
  if (found == 0) check(CUBLAS_STATUS_NOT_SUPPORTED, "choose an algorithm");
  return result.algo;
}

void CublasLt::multiply(const DenseShape& shape, const cublasLtMatmulAlgo_t& algorithm,
                        const DenseOperands& operands, std::size_t workspace_size, Stream stream) const {
  Descriptors described(shape);
  const float one = 1;
  const float zero = 0;
  check(functions().matmul(handle_, &described.operation, &one, operands.weights, &described.weights,
                           operands.x, &described.x, &zero, operands.y, &described.y, operands.y,
                           &described.y, &algorithm, operands.workspace, workspace_size, stream),
        "multiply");
}

}  // namespace garfish::detail::gpu
