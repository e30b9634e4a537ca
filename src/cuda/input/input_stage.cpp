#include "cuda/input/input_stage.hpp"

#include "core/elements.hpp"
#include "core/sizes.hpp"

namespace garfish::detail::gpu {
namespace {

bool has_lean_kernels(const GpuProperties& gpu) {
  return gpu.capability == 90;
}

}  // namespace

void load_input_stage(const GpuProperties& gpu, DType activation_dtype) {
  load_row_copy();
  if (activation_dtype == DType::f32) return;
  load_staging(activation_dtype);
  if (!has_lean_kernels(gpu)) return;
  load_reordering();
  load_token_rounding(activation_dtype);
}

InputStage::InputStage(const GpuProperties& gpu, const PackedLayout& layout, InputForm form)
    : layout_(layout),
      form_(form),
      multiprocessors_(gpu.multiprocessors),
      has_lean_kernels_(has_lean_kernels(gpu)) {}

bool InputStage::always_runs(const LayerSpec& spec, InputForm form) {
  return (spec.has_pre_scale && !form.applies_pre_scale) || spec.order_length > 0 ||
         spec.scheme.input_rounding != InputRounding::none;
}

DType InputStage::staged_dtype() const {
  return form_.type == StagedType::wide ? layout_.spec.activation_dtype : DType::e4m3;
}

int InputStage::staged_positions() const {
  return static_cast<int>(round_up(layout_.positions(), staged_multiple));
}

bool InputStage::has_group_scales() const {
  return has_fp8_groups(layout_.spec.scheme.input_rounding) && form_.type != StagedType::wide;
}

bool InputStage::has_token_scales() const {
  const InputRounding rounding = layout_.spec.scheme.input_rounding;
  return form_.needs_token_scales || rounding == InputRounding::fp8_per_token ||
         (has_fp8_groups(rounding) && !has_group_scales());
}

std::size_t InputStage::rows_size(std::int64_t tokens) const {
  return aligned_copy_size(staged_dtype(), round_up(tokens, group_token_multiple), staged_positions());
}

std::size_t InputStage::workspace_size(std::int64_t tokens) const {
  const int scales = has_group_scales() ? layout_.input_tiles : static_cast<int>(has_token_scales());
  return rows_size(tokens) + aligned_copy_size(DType::f32, scales, round_up(tokens, group_token_multiple));
}

std::size_t InputStage::workspace_used(const ConstMatrix& x) const {
  return always_runs(layout_.spec, form_) || !has_aligned_rows(x) ? workspace_size(x.rows) : 0;
}

bool InputStage::serves_as_given(const ConstMatrix& x, const ConstMatrix& scales) const {
  if (!is_rounded(x.dtype)) return workspace_used(x) == 0;
  if (form_.type != StagedType::fp8 || !has_aligned_rows(x) || x.columns % staged_multiple != 0) return false;
  if (scales.data == nullptr) return !has_token_scales();
  return is_aligned(scales.data, 16) && (scales.row_stride == 1 || x.rows == 1) &&
         (!has_group_scales() || (scales.column_stride == x.rows && x.rows % group_token_multiple == 0));
}

void InputStage::launch(const Staging& staging, bool dependent, Stream stream) const {
  if (has_lean_kernels_ && suits_reordering(staging)) {
    launch_reordering(staging, multiprocessors_, dependent, stream);
  } else if (has_lean_kernels_ && suits_token_rounding(staging, multiprocessors_)) {
    launch_token_rounding(staging, dependent, stream);
  } else {
    launch_staging(staging, multiprocessors_, dependent, stream);
  }
}

StagedInput InputStage::prepare(const Call& call) const {
  const ConstMatrix& x = call.x;
  const auto with_scales = [this](const ConstMatrix& rows, const void* scales, bool is_copy) {
    const auto* floats = static_cast<const float*>(scales);
    return StagedInput{rows, has_token_scales() ? floats : nullptr, has_group_scales() ? floats : nullptr,
                       is_copy};
  };
  if (serves_as_given(x, call.given_scales.scales)) {
    return with_scales(x.rows > 1 ? x : x.with_row_stride(aligned_stride(x.dtype, x.columns)),
                       call.given_scales.scales.data, false);
  }
  if (x.dtype == DType::f32) {
    const Matrix copy = aligned_copy_at(call.workspace, x);
    copy_rows(x, layout_.pre_scale(call.packed), copy, call.stream);
    return with_scales(copy, nullptr, true);
  }

  auto* scales = reinterpret_cast<float*>(call.workspace + rows_size(x.rows));
  launch({.x = x,
          .given_scales = call.given_scales,
          .pre_scale = form_.applies_pre_scale ? nullptr : layout_.pre_scale(call.packed),
          .order = layout_.order(call.packed),
          .constants = layout_.constants(call.packed),
          .rounding = layout_.spec.scheme.input_rounding,
          .settled = call.settled,
          .type = form_.type,
          .activation_dtype = layout_.spec.activation_dtype,
          .positions = staged_positions(),
          .staged = call.workspace,
          .token_scales = has_token_scales() ? scales : nullptr,
          .group_scales = has_group_scales() ? scales : nullptr,
          .group_stride = round_up(x.rows, group_token_multiple)},
         call.dependent_launch, call.stream);
  return with_scales({call.workspace, staged_dtype(), {x.rows, staged_positions()}, x.device}, scales, true);
}

}  // namespace garfish::detail::gpu
