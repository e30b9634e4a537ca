#include "garfish/quantize.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <span>

#include "core/errors.hpp"
#include "core/matrix_checks.hpp"
#include "devices/backends.hpp"
#include "devices/matrix_maker.hpp"
#include "formats/input_rounding.hpp"
#include "garfish/quantizer.hpp"
#include "quantizer/quantizer.hpp"
#include "transforms/quantize_floats.hpp"

namespace garfish {
namespace {

using detail::Quantization;
using detail::require;

constexpr std::string_view dense_role = "the dense matrix";

void check_method(QuantizeMethod method, ZeroKind zero_kind) {
  require(method >= QuantizeMethod::absmax && method <= QuantizeMethod::search,
          "unknown quantization method ", static_cast<int>(method));
  const bool symmetric = zero_kind == ZeroKind::symmetric;
  require(method != QuantizeMethod::absmax || symmetric,
          "the absmax method needs a symmetric scheme; use minmax or search");
  require(method != QuantizeMethod::minmax || !symmetric,
          "the minmax method needs a scheme with zero points or offsets; use absmax or search");
}

void check_operand(std::string_view role, const ConstMatrix& matrix, DType dtype, std::int64_t rows,
                   std::int64_t columns, Device device) {
  detail::check_matrix(role, matrix, rows, columns, device);
  detail::check_dtype(role, matrix, dtype);
}

void check_contiguous_rows(std::string_view role, const ConstMatrix& matrix, std::int64_t rows,
                           std::int64_t columns, Device device) {
  check_operand(role, matrix, DType::f32, rows, columns, device);
  require(matrix.column_stride == 1 || columns <= 1, role, " must have contiguous rows");
}

void check_output(std::string_view role, const Matrix& matrix, DType dtype, std::int64_t rows,
                  std::int64_t columns, Device device) {
  check_operand(role, matrix, dtype, rows, columns, device);
  detail::check_distinct_elements(role, matrix);
}

void check_apart(const std::array<ConstMatrix, 4>& matrices) {
  for (std::size_t later = 1; later < matrices.size(); ++later) {
    for (const ConstMatrix& earlier : std::span(matrices).first(later)) {
      require(!detail::overlap(detail::extent_of(earlier), detail::extent_of(matrices[later])),
              "two of wi4a16's matrices overlap");
    }
  }
}

void run_and_wait(Quantization job, Stream stream) {
  const Device device = job.dense.device;
  const detail::Backend& backend = detail::backend_of(device);
  std::uint64_t fault = Quantization::no_fault;
  const Buffer fault_on_device(sizeof fault, device);
  job.first_fault = reinterpret_cast<std::uint64_t*>(fault_on_device.data());
  backend.memory().fill(job.first_fault, 0xFF, sizeof fault, stream);
  backend.jobs().quantize(job, stream);
  copy(&fault, Device::cpu(), job.first_fault, device, sizeof fault, stream);
  if (fault == Quantization::no_fault) return;
  const auto place = static_cast<std::int64_t>(fault);
  detail::fail_not_finite(place / job.dense.columns, place % job.dense.columns);
}

Weights quantize_integers(const ConstMatrix& dense, const Scheme& scheme, QuantizeMethod method,
                          const float* importance, Stream stream) {
  Weights weights;
  const detail::MatrixMaker make{weights.owners, dense.device};
  const Matrix codes = make.codes(scheme.dtype(), dense.rows, dense.columns);
  const Matrix scales = make.matrix(dense.dtype, dense.rows, scheme.group_count(dense.columns));
  Matrix zeros;
  if (scheme.zero_kind != ZeroKind::symmetric) {
    const DType dtype = scheme.zero_kind == ZeroKind::point ? DType::uint8 : dense.dtype;
    zeros = make.matrix(dtype, dense.rows, scales.columns);
  }

  Scheme stored = scheme;
  stored.weight_type = detail::stored_type(scheme.weight_type);
  run_and_wait({.dense = dense,
                .rule = {stored, dense.dtype},
                .searches = method == QuantizeMethod::search,
                .form = detail::CodeForm::rows,
                .codes = codes,
                .scales = scales,
                .zeros = zeros,
                .first_fault = nullptr,
                .importance = importance},
               stream);
  weights.scheme = scheme;
  weights.codes = codes;
  weights.scales = scales;
  weights.zeros = zeros;
  return weights;
}

/// A power of two is exact in every type that a checkpoint stores it in, and so is its reciprocal.
float input_scale_for(InputRounding rounding, float magnitude) {
  if (!detail::uses_input_scale(rounding)) return 1;
  if (magnitude == 0) return 0;
  const float largest =
      detail::E4m3::largest * (rounding == InputRounding::nvfp4 ? detail::E2m1::largest : 1);
  return detail::round_up_to_power_of_two(std::max(magnitude / largest, 0x1p-24F));
}

Weights quantize_with(const ConstMatrix& dense, const Scheme& scheme, QuantizeMethod method,
                      const QuantizerOptions& options, Stream stream) {
  detail::check_quantized_layer(scheme, dense.rows, dense.columns);
  detail::check_matrix(dense_role, dense, dense.rows, dense.columns, dense.device);
  detail::check_float(dense_role, dense);
  check_method(method, scheme.zero_kind);
  if (options.importance.data != nullptr)
    check_contiguous_rows("the importance", options.importance, 1, dense.columns, dense.device);
  for (const float magnitude : {options.shared_magnitude, options.input_magnitude})
    require(std::isfinite(magnitude) && magnitude >= 0, "a magnitude is ", std::to_string(magnitude),
            " but must be finite and not negative");

  const auto* importance = static_cast<const float*>(options.importance.data);
  Weights weights = detail::has_integer_codes(scheme)
                        ? quantize_integers(dense, scheme, method, importance, stream)
                        : detail::quantize_floats(
                              dense, scheme, method, detail::GlobalScale::fitted, stream,
                              detail::has_tensor_scale(scheme) ? options.shared_magnitude : 0, importance);
  weights.input_scale = input_scale_for(scheme.input_rounding, options.input_magnitude);
  return weights;
}

}  // namespace

Scheme model_scheme(std::string_view name, QuantizeMethod method) {
  Scheme scheme = Scheme::parse(name);
  const bool has_points =
      method == QuantizeMethod::minmax || (method == QuantizeMethod::search && name == "w4a16");
  if (has_points && detail::has_integer_codes(scheme)) scheme.zero_kind = ZeroKind::point;
  return scheme;
}

Weights quantize(const ConstMatrix& dense, const Scheme& scheme, QuantizeMethod method, Stream stream) {
  return quantize_with(dense, scheme, method, {}, stream);
}

Quantizer::Quantizer(const ConstMatrix& dense, const Scheme& scheme, const QuantizerOptions& options,
                     Stream stream)
    : weights_(quantize_with(dense, scheme, QuantizeMethod::search, options, stream)) {}

void Quantizer::round(const ConstMatrix& inputs, const ConstMatrix& values, const ConstMatrix& feedback,
                      const Matrix& errors, Stream stream) {
  const std::int64_t steps = inputs.columns;
  require(steps <= max_inputs, "cannot round ", steps, " inputs in one call; the most is ", max_inputs);
  const Device device = weights_.device();
  check_operand("the row of inputs", inputs, DType::int32, 1, steps, device);
  check_operand("the matrix of values", values, DType::f32, weights_.outputs(), steps, device);
  check_contiguous_rows("the matrix of feedback", feedback, steps, steps, device);
  check_output("the matrix of errors", errors, DType::f32, weights_.outputs(), steps, device);
  // The codes are this object's own, and only their view is constant.
  Matrix codes(const_cast<void*>(weights_.codes.data), weights_.codes.dtype,
               {weights_.outputs(), weights_.inputs()}, device);
  codes.row_stride = weights_.codes.row_stride;
  detail::backend_of(device).jobs().run(
      detail::RoundWithFeedback{detail::WeightsView(weights_), codes, inputs, values, feedback, errors},
      stream);
}

void quantize_wi4a16(const ConstMatrix& dense, const Matrix& codes, const Matrix& scales, const Matrix& zeros,
                     Stream stream) {
  constexpr Scheme scheme{.weight_type = WeightType::int4, .group_size = 128};
  const std::int64_t inputs = dense.rows;
  const std::int64_t outputs = dense.columns;
  detail::check_matrix(dense_role, dense, inputs, outputs, dense.device);
  require(dense.dtype == DType::f16 || dense.dtype == DType::bf16, dense_role, " is ", name(dense.dtype),
          " but wi4a16 takes f16 or bf16");
  require(inputs % scheme.group_size == 0 && outputs % 2 == 0, dense_role, " is [", inputs, ", ", outputs,
          "] but wi4a16 takes [K, N] with K a multiple of 128 and N even");
  const std::int64_t groups = inputs / scheme.group_size;
  check_output("the matrix of codes", codes, DType::int8, outputs / 2, inputs, dense.device);
  check_output("the matrix of scales", scales, dense.dtype, groups, outputs, dense.device);
  check_output("the matrix of zeros", zeros, dense.dtype, groups, outputs, dense.device);
  if (inputs == 0 || outputs == 0) return;
  detail::check_layer(scheme, outputs, inputs);
  check_apart({dense, codes, scales, zeros});

  run_and_wait({.dense = dense.transposed(),
                .rule = {scheme, dense.dtype},
                .searches = false,
                .form = detail::CodeForm::pairs,
                .codes = codes,
                .scales = scales.transposed(),
                .zeros = zeros.transposed(),
                .first_fault = nullptr},
               stream);
}

}  // namespace garfish
