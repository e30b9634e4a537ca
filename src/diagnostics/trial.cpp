#include "diagnostics/trial.hpp"

#include "core/errors.hpp"
#include "core/matrix_checks.hpp"
#include "core/sizes.hpp"
#include "devices/backends.hpp"
#include "layer/operands.hpp"

namespace garfish {
namespace detail {
namespace {

DType rounded_dtype(const Scheme& scheme) {
  require(scheme.input_rounding != InputRounding::none, scheme.name(), " layers cannot take a rounded x");
  return rounds_to_fp8(scheme.input_rounding) ? DType::e4m3 : DType::e2m1;
}

}  // namespace

Trial::Trial(const Weights& weights, DType activation_dtype, Device device, std::int64_t tokens,
             Effort effort, bool rounded_input)
    : x_(random_input(weights, rounded_input ? rounded_dtype(weights.scheme) : activation_dtype, tokens,
                      device)),
      input_scales_(constant_scales(weights)),
      y_(allocate(activation_dtype, tokens, LayerSpec::of(weights, activation_dtype).y_columns(), device)),
      check_(weights.to(device), x_, {.input_scales = input_scales_}, activation_dtype, activation_dtype,
             affordable_products(device, effort)) {}

Matrix Trial::allocate(DType dtype, std::int64_t tokens, std::int64_t columns, Device device) {
  check_token_count(tokens);
  memory_.emplace_back(static_cast<std::size_t>(ceil_div(tokens * columns * bit_width(dtype), 8)), device);
  return {memory_.back().data(), dtype, {tokens, columns}, device};
}

Matrix Trial::random_input(const Weights& weights, DType dtype, std::int64_t tokens, Device device) {
  const Matrix x = allocate(dtype, tokens, weights.inputs(), device);
  // The bytes of random e4m3 serve as e2m1 too.
  const Matrix bytes(x.data, DType::e4m3, {static_cast<std::int64_t>(extent_bytes(x))}, device);
  backend_of(device).jobs().run(is_rounded(dtype) ? FillRandom{bytes, 100, 1} : FillRandom{x, 1, 1}, nullptr);
  return x;
}

ConstMatrix Trial::constant_scales(const Weights& weights) {
  const InputRounding rounding = weights.scheme.input_rounding;
  if (!is_rounded(x_.dtype) || rounding == InputRounding::fp8_static) return {};
  Matrix scales = allocate(rounds_to_fp8(rounding) ? DType::f32 : DType::e4m3, x_.rows,
                           ceil_div(x_.columns, rounding_group(rounding, x_.columns)), x_.device);
  constexpr std::uint8_t modest_scale = 0x3C;  // 1.5 as e4m3, and about 0.01 as each byte of an f32.
  backend_of(x_.device).memory().fill(scales.data, modest_scale, extent_bytes(scales), nullptr);
  if (has_fp8_groups(rounding)) {
    // The only order that cuBLASLt takes, and the one that needs no copy.
    scales.row_stride = 1;
    scales.column_stride = x_.rows;
  }
  return scales;
}

void Trial::poison() const {
  if (y_.rows == 0) return;
  backend_of(y_.device).memory().fill(y_.data, 0xFF, extent_bytes(y_), nullptr);
  synchronize(y_.device);
}

}  // namespace detail

Verification verify(const Linear& layer, const Weights& weights, std::int64_t tokens) {
  const LayerSpec& spec = layer.spec();
  detail::require(weights.outputs() == spec.outputs && weights.inputs() == spec.inputs, "the weights are [",
                  weights.outputs(), ", ", weights.inputs(), "] but the layer is [", spec.outputs, ", ",
                  spec.inputs, "]");
  detail::require(weights.gate.has_value() == spec.gate.has_value(),
                  "only one of the weights and the layer is gated");
  const Buffer workspace(layer.workspace_size(tokens), layer.device());
  const detail::Trial trial(weights, spec.activation_dtype, layer.device(), tokens);
  trial.poison();
  layer.forward(trial.x(), trial.y(), workspace.bytes());
  return trial.judge();
}

}  // namespace garfish
