#include "layer/operands.hpp"

#include <memory>

#include "backend/executor.hpp"
#include "core/errors.hpp"
#include "core/matrix_checks.hpp"
#include "core/sizes.hpp"
#include "formats/input_rounding.hpp"

namespace garfish::detail {
namespace {

using Bytes = std::span<const std::byte>;

/// Whether the bytes hold any of the call's scales or its alpha.
bool overlaps_options(Bytes bytes, const ForwardOptions& options) {
  ConstMatrix scales = options.input_scales;
  if (options.swizzled_scales)
    scales = {scales.data, scales.dtype, {round_up(scales.rows, 128), round_up(scales.columns, 4)}};
  return (scales.data != nullptr && overlap(bytes, extent_of(scales))) ||
         (options.device_alpha != nullptr &&
          overlap(bytes, std::as_bytes(std::span(options.device_alpha, 1))));
}

void check_contiguous_rows(std::string_view role, const ConstMatrix& matrix) {
  require(matrix.column_stride == 1 || matrix.columns == 1, role, " has the column stride ",
          matrix.column_stride, " but its rows must be contiguous");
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
  check_contiguous_rows("y", y);
  check_distinct_elements("y", y);
  require(is_aligned(options.device_alpha, sizeof(float)), "device_alpha must be aligned to 4 bytes");
  require(are_apart(x, y), "x and y overlap");
  require(!overlaps_options(extent_of(y), options), "y overlaps input_scales or device_alpha");
}

void check_summands(Device device, const ConstMatrix& x, const ConstMatrix& y) {
  check_matrix("x", x, x.rows, x.columns, device);
  check_matrix("y", y, x.rows, x.columns, device);
  check_dtype("y", y, x.dtype);
  check_contiguous_rows("x", x);
  check_contiguous_rows("y", y);
  check_distinct_elements("x", x);
  check_distinct_elements("y", y);
  require(coincide(x, y) || are_apart(x, y), "x and y overlap, but are not the same view");
}

std::size_t with_alignment_slack(std::size_t size) {
  return size == 0 ? 0 : size + workspace_alignment - 1;
}

std::byte* checked_workspace(std::span<std::byte> workspace, std::size_t needed, const ConstMatrix& x,
                             const ConstMatrix& y, const ForwardOptions& options) {
  if (needed == 0) return workspace.data();
  void* aligned = workspace.data();
  std::size_t available = workspace.size();
  require(aligned != nullptr && available >= with_alignment_slack(needed), "the workspace has ",
          aligned != nullptr ? available : 0, " bytes but ", x.rows, " rows need ",
          with_alignment_slack(needed), "; ask workspace_size()");
  const std::span used(static_cast<std::byte*>(std::align(workspace_alignment, needed, aligned, available)),
                       needed);
  require(!overlap(used, extent_of(x)) && !overlap(used, extent_of(y)), "the workspace overlaps x or y");
  require(!overlaps_options(used, options), "the workspace overlaps input_scales or device_alpha");
  return used.data();
}

}  // namespace garfish::detail
