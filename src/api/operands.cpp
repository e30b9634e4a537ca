#include "api/operands.hpp"

#include <functional>

#include "core/elements.hpp"
#include "core/errors.hpp"
#include "core/matrix_checks.hpp"
#include "core/sizes.hpp"
#include "formats/input_rounding.hpp"

namespace garfish::detail {
namespace {

using Bytes = std::span<const std::byte>;

Bytes bytes_of(const ConstMatrix& matrix) {
  return {static_cast<const std::byte*>(matrix.data), extent_bytes(matrix)};
}

bool overlap(Bytes one, Bytes other) {
  constexpr std::less before;
  return !one.empty() && !other.empty() && before(one.data(), other.data() + other.size()) &&
         before(other.data(), one.data() + one.size());
}

/// Whether the bytes hold any of the call's scales or its alpha.
bool overlap(Bytes bytes, const ForwardOptions& options) {
  ConstMatrix scales = options.input_scales;
  if (options.swizzled_scales)
    scales = {scales.data, scales.dtype, {round_up(scales.rows, 128), round_up(scales.columns, 4)}};
  return (scales.data != nullptr && overlap(bytes, bytes_of(scales))) ||
         (options.device_alpha != nullptr &&
          overlap(bytes, std::as_bytes(std::span(options.device_alpha, 1))));
}

/// Separate columns of one buffer have overlapping extents, but no element in common.
bool are_side_by_side(const ConstMatrix& x, const ConstMatrix& y) {
  const std::int64_t stride = y.row_stride;
  if (x.dtype != y.dtype || x.row_stride != stride || x.column_stride != 1 || stride == 0) return false;
  const std::int64_t distance = (bytes_of(y).data() - bytes_of(x).data()) / byte_width(y.dtype);
  const std::int64_t first_column = (distance % stride + stride) % stride;
  return first_column >= x.columns && first_column + y.columns <= stride;
}

void check_rounded_input(const LayerSpec& spec, Device device, const ConstMatrix& x,
                         const ForwardOptions& options) {
  const InputRounding rounding = spec.scheme.input_rounding;
  const bool is_fp4 = rounding == InputRounding::nvfp4;
  check_dtype("a rounded x", x, is_fp4 ? DType::e2m1 : DType::e4m3);
  require(!spec.has_pre_scale && spec.order_length == 0,
          "x cannot come rounded to a layer with a pre-scale or an input order");
  require(is_fp4 || !options.swizzled_scales, "only NVFP4's input_scales can be swizzled");
  if (rounding == InputRounding::fp8_static) {
    require(options.input_scales.data == nullptr, "input_scales is given but the layer has a static one");
    return;
  }
  check_matrix("input_scales", options.input_scales, x.rows,
               ceil_div(spec.inputs, rounding_group(rounding, spec.inputs)), device);
  check_dtype("input_scales", options.input_scales, is_fp4 ? DType::e4m3 : DType::f32);
}

}  // namespace

void check_token_count(std::int64_t tokens) {
  require(tokens >= 0 && tokens <= max_token_count, "a call has ", tokens, " rows, but must have from 0 to ",
          max_token_count);
}

void check_operands(const LayerSpec& spec, Device device, const ConstMatrix& x, const ConstMatrix& y,
                    const ForwardOptions& options) {
  check_token_count(x.rows);
  check_matrix("x", x, x.rows, spec.inputs, device);
  check_matrix("y", y, x.rows, spec.outputs, device);
  if (is_rounded(x.dtype) && spec.scheme.input_rounding != InputRounding::none) {
    check_rounded_input(spec, device, x, options);
  } else {
    check_dtype("x", x, spec.activation_dtype);
    require(options.input_scales.data == nullptr && !options.swizzled_scales,
            "input_scales is given but x is not rounded");
  }
  check_dtype("y", y, spec.activation_dtype);
  require(y.column_stride == 1 || y.columns == 1, "y has the column stride ", y.column_stride,
          " but its rows must be contiguous");
  check_distinct_elements("y", y);
  require(is_aligned(options.device_alpha, sizeof(float)), "device_alpha must be aligned to 4 bytes");
  const Bytes output = bytes_of(y);
  require(!overlap(bytes_of(x), output) || are_side_by_side(x, y), "x and y overlap");
  require(!overlap(output, options), "y overlaps input_scales or device_alpha");
}

void check_workspace_is_apart(Bytes workspace, const ConstMatrix& x, const ConstMatrix& y,
                              const ForwardOptions& options) {
  require(!overlap(workspace, bytes_of(x)) && !overlap(workspace, bytes_of(y)),
          "the workspace overlaps x or y");
  require(!overlap(workspace, options), "the workspace overlaps input_scales or device_alpha");
}

}  // namespace garfish::detail
