#include "layer/operands.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <memory>

#include "backend/aligned_rows.hpp"
#include "core/errors.hpp"
#include "core/matrix_checks.hpp"
#include "core/sizes.hpp"
#include "formats/input_rounding.hpp"
#include "weights/view.hpp"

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

/// It has the shape, type and device of `model`, and contiguous rows.
void check_like(std::string_view role, const ConstMatrix& matrix, const ConstMatrix& model, Device device) {
  check_matrix(role, matrix, model.rows, model.columns, device);
  check_dtype(role, matrix, model.dtype);
  check_contiguous_rows(role, matrix);
}

void check_output_like(std::string_view role, const ConstMatrix& matrix, const ConstMatrix& model,
                       Device device) {
  check_like(role, matrix, model, device);
  check_distinct_elements(role, matrix);
}

/// A matrix that a call reads or writes. It is absent if its data is null.
struct Operand {
  std::string_view role;
  ConstMatrix matrix;
  bool is_written = false;
  /// Two operands may be the same view if these masks have a bit in common.
  unsigned in_place = 0;
};

void check_apart(std::span<const Operand> operands) {
  for (const Operand& one : operands) {
    if (one.matrix.data == nullptr) continue;
    for (const Operand& other : std::span(&one + 1, operands.data() + operands.size())) {
      if (other.matrix.data == nullptr || !(one.is_written || other.is_written)) continue;
      const bool may_coincide = (one.in_place & other.in_place) != 0;
      require((may_coincide && coincide(one.matrix, other.matrix)) || are_apart(one.matrix, other.matrix),
              one.role, " and ", other.role, " overlap", may_coincide ? ", but are not the same view" : "");
    }
  }
}

std::array<Operand, 8> operands_of(const ConstMatrix& x, const ConstMatrix& y,
                                   const ForwardOptions& options) {
  enum InPlace : std::uint8_t { sum_in_x = 1, sum_in_residual = 2, sum_as_residual = 4, residual_in_y = 8 };
  return {{{"x", x, false, sum_in_x},
           {"y", y, true, residual_in_y},
           {"the weight of norm", options.norm.weight},
           {"input_residual", options.input_residual, false, sum_in_residual},
           {"input_sum", options.input_sum, true, sum_in_x | sum_in_residual | sum_as_residual},
           {"residual", options.residual, false, residual_in_y | sum_as_residual},
           {"the weight of next_norm", options.next_norm.weight},
           {"normed", options.normed, true}}};
}

std::array<Operand, 7> operands_of(const ConstMatrix& x, const Routing& routing, const ConstMatrix& y,
                                   const ExpertsForwardOptions& options) {
  enum InPlace : std::uint8_t { y_in_x = 1, residual_in_y = 2 };
  return {{{"x", x, false, y_in_x},
           {"y", y, true, y_in_x | residual_in_y},
           {"the ids", routing.ids},
           {"the routes' weights", routing.weights},
           {"residual", options.residual, false, residual_in_y},
           {"the weight of next_norm", options.next_norm.weight},
           {"normed", options.normed, true}}};
}

/// The part of a workspace that a call with this many rows uses.
std::span<std::byte> used_part(std::span<std::byte> workspace, std::size_t needed, std::int64_t tokens,
                               std::span<const Operand> operands) {
  void* aligned = workspace.data();
  std::size_t available = workspace.size();
  require(aligned != nullptr && available >= with_alignment_slack(needed), "the workspace has ",
          aligned != nullptr ? available : 0, " bytes but ", tokens, " rows need ",
          with_alignment_slack(needed), "; ask workspace_size()");
  const std::span used(static_cast<std::byte*>(std::align(workspace_alignment, needed, aligned, available)),
                       needed);
  for (const Operand& operand : operands) {
    require(operand.matrix.data == nullptr || !overlap(used, extent_of(operand.matrix)),
            "the workspace overlaps ", operand.role);
  }
  return used;
}

void check_norm(std::string_view role, const RmsNorm& norm, const ConstMatrix& rows, Device device) {
  check_float("the matrix to normalize", rows);
  require(rows.columns >= 1 && rows.columns <= max_norm_columns, "cannot normalize rows of ", rows.columns,
          " columns; they must have from 1 to ", max_norm_columns);
  check_matrix(role, norm.weight, 1, rows.columns, device);
  check_float(role, norm.weight);
  require(std::isfinite(norm.epsilon) && norm.epsilon >= 0,
          "a norm's epsilon must be finite and not negative");
  require(std::isfinite(norm.weight_offset), "a norm's weight_offset must be finite");
}

void check_rows_in(Device device, const ConstMatrix& x, const ForwardOptions& options) {
  const bool has_norm = options.norm.weight.data != nullptr;
  if (has_norm) check_norm("the weight of norm", options.norm, x, device);
  if (options.input_residual.data == nullptr && options.input_sum.data == nullptr) return;
  require(has_norm, "input_residual and input_sum need a norm");
  check_like("input_residual", options.input_residual, x, device);
  check_output_like("input_sum", options.input_sum, x, device);
}

void check_rows_out(const LayerSpec& spec, Device device, const ConstMatrix& y,
                    const ForwardOptions& options) {
  require(y.dtype == spec.activation_dtype || y.dtype == DType::f32, "y is ", name(y.dtype), " but must be ",
          name(spec.activation_dtype), spec.activation_dtype == DType::f32 ? "" : " or f32");
  check_contiguous_rows("y", y);
  check_distinct_elements("y", y);
  check_activation(options.activation);
  require(!spec.gate || options.activation == Activation::none,
          "activation is given but the layer has a gate");
  require(spec.gate || !options.ungated, "ungated is set but the layer has no gate");
  if (options.residual.data != nullptr) check_like("residual", options.residual, y, device);
  if (options.next_norm.weight.data == nullptr && options.normed.data == nullptr) return;
  check_dtype("a y that is normalized", y, spec.activation_dtype);
  check_norm("the weight of next_norm", options.next_norm, y, device);
  check_output_like("normed", options.normed, y, device);
}

}  // namespace

void check_token_count(std::int64_t tokens) {
  require(tokens >= 0 && tokens <= max_token_count, "a call has ", tokens, " rows, but must have from 0 to ",
          max_token_count);
}

void check_route_count(std::int64_t tokens, int top_k) {
  check_token_count(tokens);
  require(tokens * top_k <= max_token_count, "a call has ", tokens, " rows with ", top_k,
          " routes each, but may have at most ", max_token_count, " routes");
}

void check_operands(const LayerSpec& spec, Device device, const ConstMatrix& x, const ConstMatrix& y,
                    const ForwardOptions& options) {
  check_token_count(x.rows);
  check_matrix("x", x, x.rows, spec.inputs, device);
  check_matrix("y", y, x.rows, options.ungated ? spec.outputs : spec.y_columns(), device);
  if (is_rounded(x.dtype) && spec.scheme.input_rounding != InputRounding::none) {
    check_rounded_input(spec, device, x, options);
  } else {
    check_dtype("x", x, spec.activation_dtype);
    require(options.input_scales.data == nullptr && !options.swizzled_scales,
            "input_scales is given but x is not rounded");
  }
  require(is_aligned(options.device_alpha, sizeof(float)), "device_alpha must be aligned to 4 bytes");
  check_rows_in(device, x, options);
  check_rows_out(spec, device, y, options);

  const std::array operands = operands_of(x, y, options);
  check_apart(operands);
  for (const Operand& operand : operands) {
    if (operand.is_written && operand.matrix.data != nullptr)
      require(!overlaps_options(extent_of(operand.matrix), options), operand.role,
              " overlaps input_scales or device_alpha");
  }
}

void check_operands(const ExpertsSpec& spec, Device device, const ConstMatrix& x, const Routing& routing,
                    const ConstMatrix& y, const ExpertsForwardOptions& options) {
  const int top_k = spec.mixture.top_k;
  check_route_count(x.rows, top_k);
  check_matrix("x", x, x.rows, spec.hidden_size(), device);
  check_dtype("x", x, spec.up.activation_dtype);
  check_matrix("Routing::ids", routing.ids, x.rows, top_k, device);
  require(routing.ids.dtype == DType::int32 || routing.ids.dtype == DType::int64, "Routing::ids is ",
          name(routing.ids.dtype), " but must be int32 or int64");
  check_matrix("Routing::weights", routing.weights, x.rows, top_k, device);
  check_float("Routing::weights", routing.weights);
  check_matrix("y", y, x.rows, spec.hidden_size(), device);
  check_rows_out(spec.down, device, y,
                 {.residual = options.residual, .next_norm = options.next_norm, .normed = options.normed});
  check_apart(operands_of(x, routing, y, options));
}

void check_router_operands(const ConstMatrix& logits, const ConstMatrix& ids, const ConstMatrix& weights,
                           const ConstMatrix& choice_bias) {
  const Device device = logits.device;
  check_matrix("logits", logits, logits.rows, logits.columns, device);
  check_float("logits", logits);
  require(logits.columns >= 1 && logits.columns <= max_experts, "there are logits for ", logits.columns,
          " experts, but a router may have from 1 to ", max_experts);
  const std::int64_t most = std::min<std::int64_t>(logits.columns, max_top_k);
  require(ids.columns >= 1 && ids.columns <= most, "ids has ", ids.columns,
          " columns, but must have from 1 to ", most);
  check_route_count(logits.rows, static_cast<int>(ids.columns));
  check_matrix("ids", ids, logits.rows, ids.columns, device);
  check_dtype("ids", ids, DType::int32);
  check_distinct_elements("ids", ids);
  check_float_output("weights", weights, ids.rows, ids.columns, device);
  check_dtype("weights", weights, DType::f32);
  if (choice_bias.data != nullptr) {
    check_matrix("choice_bias", choice_bias, 1, logits.columns, device);
    check_float("choice_bias", choice_bias);
  }
  check_apart(std::to_array<Operand>(
      {{"logits", logits}, {"ids", ids, true}, {"weights", weights, true}, {"choice_bias", choice_bias}}));
}

void check_norm_operands(const ConstMatrix& x, const RmsNorm& norm, const ConstMatrix& y,
                         const ConstMatrix& residual, const ConstMatrix& sum) {
  check_token_count(x.rows);
  check_matrix("x", x, x.rows, x.columns, x.device);
  check_norm("the norm's weight", norm, x, x.device);
  check_output_like("y", y, x, x.device);
  if (residual.data != nullptr || sum.data != nullptr) {
    check_like("residual", residual, x, x.device);
    check_output_like("sum", sum, x, x.device);
  }
  enum InPlace : std::uint8_t { y_in_x = 1, sum_in_x = 2, sum_in_residual = 4 };
  check_apart(std::to_array<Operand>({{"x", x, false, y_in_x | sum_in_x},
                                      {"y", y, true, y_in_x},
                                      {"the norm's weight", norm.weight},
                                      {"residual", residual, false, sum_in_residual},
                                      {"sum", sum, true, sum_in_x | sum_in_residual}}));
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
  if (needed == 0) return nullptr;
  const std::span used = used_part(workspace, needed, x.rows, operands_of(x, y, options));
  require(!overlaps_options(used, options), "the workspace overlaps input_scales or device_alpha");
  return used.data();
}

std::byte* checked_workspace(std::span<std::byte> workspace, std::size_t needed, const ConstMatrix& x,
                             const Routing& routing, const ConstMatrix& y,
                             const ExpertsForwardOptions& options) {
  if (needed == 0) return nullptr;
  return used_part(workspace, needed, x.rows, operands_of(x, routing, y, options)).data();
}

}  // namespace garfish::detail
