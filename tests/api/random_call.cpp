#include "api/random_call.hpp"

#include "core/errors.hpp"
#include "devices/backends.hpp"
#include "support/layers.hpp"

namespace garfish::testing {
namespace {

using detail::concat;

void require_that(const ::testing::AssertionResult& result) {
  if (!result) throw std::runtime_error(result.message());
}

void require_intact(const GuardedMemory& memory, const char* operand) {
  if (!memory.guards_are_intact())
    throw std::runtime_error(concat("bytes beside ", operand, " were written"));
}

std::string describe(const char* role, const ConstMatrix& matrix) {
  if (matrix.data == nullptr) return "";
  return concat("; ", role, " is ", name(matrix.dtype), " [", matrix.rows, ", ", matrix.columns,
                "] with strides ", matrix.row_stride, ", ", matrix.column_stride, " at ",
                reinterpret_cast<std::uintptr_t>(matrix.data) % 256);
}

std::string describe(const ForwardOptions& options) {
  return concat("; alpha is ",
                options.device_alpha != nullptr ? "on the device" : std::to_string(options.alpha),
                "; activation ", static_cast<int>(options.activation), options.ungated ? "; ungated" : "",
                describe("the norm's weight", options.norm.weight),
                describe("input_residual", options.input_residual), describe("input_sum", options.input_sum),
                describe("residual", options.residual), describe("normed", options.normed));
}

Matrix filled(const Matrix& matrix, std::uint64_t seed) {
  detail::backend_of(matrix.device).jobs().run(detail::FillRandom{matrix, 2, seed}, nullptr);
  return matrix;
}

}  // namespace

RandomCall::RandomCall(Dice& dice, const Weights& weights, const LayerSpec& spec, CallMemory& memory)
    : spec_(spec),
      memory_(memory),
      device_(weights.device()),
      tokens_(random_tokens(dice, spec, device_)),
      seed_(dice.bits()),
      x_dtype_(spec.activation_dtype),
      y_dtype_(spec.activation_dtype),
      options_{.alpha = dice.pick({1.0F, 1.0F, 0.75F, -1.5F, 0.3F})} {
  choose_input(dice);
  choose_output(dice);
  ForwardOptions options = options_;
  options.residual = place_residual(dice, place_rows(dice, memory_.y, y_dtype_, y_columns()));
  check_.emplace(weights, reference_input(dice), options, spec.activation_dtype, y_dtype_, every_output);
}

double RandomCall::run(Dice& dice, const Linear& layer, std::string& description) {
  const Matrix x = place_x(dice);
  const Matrix y = place_rows(dice, memory_.y, y_dtype_, y_columns());
  ForwardOptions options = options_;
  if (has_input_residual_) place_input_sum(dice, x, options);
  options.residual = place_residual(dice, y);
  if (next_norm_weight_) options.normed = place_rows(dice, memory_.normed, y_dtype_, y_columns());
  if (dice.one_in(6)) {
    auto* alpha = reinterpret_cast<float*>(memory_.alpha.place(sizeof(float), 0).data());
    copy(alpha, device_, &options_.alpha, Device::cpu(), sizeof(float));
    options.device_alpha = alpha;
    options.alpha = 77;  // To be ignored.
  }
  description = concat(layer.tactic(tokens_).name(), describe("x", x), describe("y", y), describe(options));
  layer.forward(x, y, memory_.workspace.place(layer.workspace_size(tokens_), dice.below(256)), nullptr,
                options);

  Verification verdict = (*check_)(y);
  // The test of noise is about a mean, which chance can take past its limit if there are very few outputs.
  constexpr std::int64_t fewest_outputs_for_a_mean = 32;
  if (verdict.total < fewest_outputs_for_a_mean) verdict.passed = verdict.worst_error <= 1;
  require_that(passed(verdict));
  require_intact(memory_.y, "y");
  require_intact(memory_.workspace, "the workspace");
  if (has_input_residual_) {
    require_that(are_identical(values_of(options.input_sum), input_sums_));
    require_intact(memory_.input_residual, "input_residual");
    require_intact(memory_.input_sum, "input_sum");
  }
  if (next_norm_weight_) {
    require_that(is_norm_of(options.normed, y, options.next_norm));
    require_intact(memory_.normed, "normed");
  }
  return verdict.worst_error;
}

void RandomCall::choose_input(Dice& dice) {
  const InputRounding rounding = spec_.scheme.input_rounding;
  if (dice.one_in(3)) {
    options_.norm = random_norm(dice, spec_.activation_dtype, spec_.inputs, device_, norm_weight_);
    has_input_residual_ = dice.one_in(2);
  } else if (rounding != InputRounding::none && !spec_.has_pre_scale && spec_.order_length == 0 &&
             dice.one_in(2)) {
    x_dtype_ = rounding == InputRounding::nvfp4 ? DType::e2m1 : DType::e4m3;
    options_.swizzled_scales = x_dtype_ == DType::e2m1 && dice.one_in(2);
    options_.input_scales = scales_.emplace(spec_, tokens_, options_.swizzled_scales, device_).view();
  }
}

void RandomCall::choose_output(Dice& dice) {
  using enum Residual;
  options_.ungated = spec_.gate && dice.one_in(4);
  if (!spec_.gate && dice.one_in(5)) options_.activation = random_activation(dice);
  residual_ = dice.pick({none, none, none, none, none, apart, in_y, one_row});
  if (dice.one_in(6)) y_dtype_ = DType::f32;
  // Products of outputs can pass the range of f16, and a row with an infinity has no norm.
  const bool stays_finite =
      y_dtype_ != DType::f16 || (!spec_.gate && options_.activation != Activation::relu2);
  if (y_dtype_ == spec_.activation_dtype && stays_finite && dice.one_in(8))
    options_.next_norm = random_norm(dice, y_dtype_, y_columns(), device_, next_norm_weight_);
}

/// A last bit of the norm can move a rounded activation by a whole level. So the norm is checked by itself,
/// and the product against that result, which a layer's own norm has to match exactly.
ConstMatrix RandomCall::reference_input(Dice& dice) {
  const Matrix x = place_x(dice);
  if (!norm_weight_) return x;
  ForwardOptions options;
  if (has_input_residual_) {
    place_input_sum(dice, x, options);
    input_sums_ = sums_of(x, options.input_residual);
  }
  const Matrix normed = normed_input_.emplace(x_dtype_, tokens_, spec_.inputs, device_).view();
  rms_norm(x, options_.norm, normed, nullptr, options.input_residual, options.input_sum);
  require_that(is_norm_of(normed, has_input_residual_ ? options.input_sum : x, options_.norm));
  return normed;
}

Matrix RandomCall::place_x(Dice& dice) const {
  // The bytes of random e4m3 serve as pairs of e2m1.
  const bool is_fp4 = x_dtype_ == DType::e2m1;
  const Placement placement = is_fp4 ? random_rows(dice, DType::e4m3, tokens_, (spec_.inputs + 1) / 2)
                                     : random_strides(dice, x_dtype_, tokens_, spec_.inputs);
  const Matrix x = filled(memory_.x.place(placement.shape, placement.offset), seed_);
  return is_fp4 ? Matrix(x.data, x_dtype_, {tokens_, spec_.inputs}, device_).with_row_stride(2 * x.row_stride)
                : x;
}

Matrix RandomCall::place_rows(Dice& dice, GuardedMemory& memory, DType dtype, std::int64_t columns) const {
  const Placement placement = random_rows(dice, dtype, tokens_, columns);
  return memory.place(placement.shape, placement.offset);
}

ConstMatrix RandomCall::place_residual(Dice& dice, const Matrix& y) const {
  if (residual_ == Residual::none) return {};
  const Matrix rows =
      residual_ == Residual::in_y ? y : place_rows(dice, memory_.residual, y.dtype, y.columns);
  return filled(rows, seed_ + 1).with_row_stride(residual_ == Residual::one_row ? 0 : rows.row_stride);
}

void RandomCall::place_input_sum(Dice& dice, const Matrix& x, ForwardOptions& options) const {
  const Matrix residual = filled(place_rows(dice, memory_.input_residual, x.dtype, x.columns), seed_ + 2);
  const Matrix apart = place_rows(dice, memory_.input_sum, x.dtype, x.columns);
  options.input_residual = residual;
  options.input_sum = dice.pick({apart, residual, x.column_stride == 1 ? x : residual});
}

}  // namespace garfish::testing
