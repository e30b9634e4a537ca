#include "layer/rows_in.hpp"

#include "backend/aligned_rows.hpp"
#include "core/elements.hpp"
#include "core/sizes.hpp"

namespace garfish::detail {

bool RowsIn::needs_pass(const Call& call) const {
  if (call.options.norm.weight.data != nullptr) return true;
  if (keeps_form()) return false;
  if (is_rounded(call.x.dtype)) return !takes_rounded(call.x, call.options.input_scales);
  return always_needs_row_pass(layout_.spec, form_) || !has_aligned_rows(call.x);
}

ProductInput RowsIn::as_given(const Call& call) const {
  const ConstMatrix& x = call.x;
  if (keeps_form()) return {.rows = x, .given_scales = GivenScales::of(call.options)};
  const auto* scales = static_cast<const float*>(call.options.input_scales.data);
  return {.rows = x.rows > 1 ? x : x.with_row_stride(aligned_stride(x.dtype, x.columns)),
          .token_scales = has_token_scales() ? scales : nullptr,
          .group_scales = has_group_scales() ? scales : nullptr};
}

std::size_t RowsIn::size(std::int64_t tokens) const {
  const int scales = has_group_scales() ? layout_.input_tiles : static_cast<int>(has_token_scales());
  return rows_size(tokens) + aligned_matrix_size(DType::f32, scales, round_up(tokens, group_token_multiple));
}

RowPass RowsIn::pass(const Call& call, std::byte* room, std::int64_t rows) const {
  const ForwardOptions& options = call.options;
  RowPass pass{.x = call.x,
               .given_scales = GivenScales::of(options),
               .finish = {.residual = options.input_residual},
               .sum = options.input_sum,
               .norm = options.norm,
               .to = aligned_matrix_at(room, dtype(), rows, columns(), call.x.device)};
  if (keeps_form()) return pass;

  auto* scales = reinterpret_cast<float*>(room + rows_size(rows));
  pass.pre_scale = form_.applies_pre_scale ? nullptr : layout_.pre_scale(call.packed);
  pass.order = layout_.order(call.packed);
  pass.rounding = layout_.spec.scheme.input_rounding;
  pass.constants = layout_.constants(call.packed);
  pass.settled = call.settled;
  pass.encoding = form_.encoding;
  pass.token_scales = has_token_scales() ? scales : nullptr;
  pass.group_scales = has_group_scales() ? scales : nullptr;
  return pass;
}

DType RowsIn::dtype() const {
  return form_.is_fp8() ? DType::e4m3 : layout_.spec.activation_dtype;
}

std::int64_t RowsIn::columns() const {
  return keeps_form() ? layout_.spec.inputs : round_up(layout_.positions(), position_multiple);
}

bool RowsIn::has_group_scales() const {
  return has_fp8_groups(layout_.spec.scheme.input_rounding) && form_.is_fp8();
}

bool RowsIn::has_token_scales() const {
  const InputRounding rounding = layout_.spec.scheme.input_rounding;
  return !keeps_form() && (form_.needs_token_scales || rounding == InputRounding::fp8_per_token ||
                           (has_fp8_groups(rounding) && !has_group_scales()));
}

std::size_t RowsIn::rows_size(std::int64_t tokens) const {
  return aligned_matrix_size(dtype(), round_up(tokens, group_token_multiple), columns());
}

bool RowsIn::takes_rounded(const ConstMatrix& x, const ConstMatrix& scales) const {
  if (form_.encoding != Encoding::fp8 || !has_aligned_rows(x) || x.columns % position_multiple != 0)
    return false;
  if (scales.data == nullptr) return !has_token_scales();
  return is_aligned(scales.data, 16) && (scales.row_stride == 1 || x.rows == 1) &&
         (!has_group_scales() || (scales.column_stride == x.rows && x.rows % group_token_multiple == 0));
}

}  // namespace garfish::detail
