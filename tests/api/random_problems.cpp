#include "api/random_problems.hpp"

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <stdexcept>
#include <string>

#include "core/sizes.hpp"
#include "formats/formats.hpp"
#include "garfish/error.hpp"
#include "quantizer/float_quantizer.hpp"

namespace garfish::testing {
namespace {

using detail::round_up;

Scheme random_scheme(Dice& dice) {
  using enum InputRounding;
  Scheme scheme = Scheme::parse(
      dice.pick({"w4a16",     "w4a16",     "w4a16",    "w4a16", "w4a8",  "w4a8", "w4a8", "w4a8-fast",
                 "w4a8-fast", "w4a8-fast", "w8a16",    "w8a16", "w8a16", "fp8",  "fp8",  "fp8a16",
                 "nvfp4",     "nvfp4a16",  "mxfp4a16", "f16",   "bf16",  "f32",  "tf32"}));
  if (scheme.input_rounding == fp8_per_token)
    scheme.input_rounding = dice.pick({fp8_static, fp8_per_token, fp8_per_group, fp8_per_group_pow2});
  if (scheme.weight_type == WeightType::fp8) {
    scheme.group_size = dice.pick({128, 256, Scheme::whole_row});
    scheme.group_outputs = dice.pick({1, 1, 24, 128, Scheme::all_outputs});
  } else if (scheme.weight_type == WeightType::int4_fast && !dice.one_in(4)) {
    // Only these have tactics that w4a8 lacks.
    scheme.input_rounding = dice.pick({fp8_static, fp8_per_token});
    scheme.group_size = dice.pick({128, 128, 256, Scheme::whole_row});
    scheme.zero_kind = dice.pick({ZeroKind::symmetric, ZeroKind::point});
  } else if (detail::has_integer_codes(scheme)) {
    scheme.group_size = dice.pick({16, 32, 64, 128, 128, 256, Scheme::whole_row});
    scheme.zero_kind = dice.pick({ZeroKind::symmetric, ZeroKind::point, ZeroKind::offset});
  }
  return scheme;
}

/// Round sides take paths of their own, and chance alone would seldom give one.
std::int64_t random_side(Dice& dice, std::int64_t least_limit, int doublings) {
  if (dice.one_in(16)) return dice.size(2, 3);
  const std::int64_t side = dice.size(least_limit, doublings);
  return round_up(side, dice.pick({1, 1, 1, 8, 16, 128}));
}

std::int64_t most_products(Device device) {
  return std::int64_t{1} << (device.is_cuda() ? 26 : 19);
}

/// A dense layer cannot where only cuBLASLt runs it, which depends on the GPU.
bool can_be_batch_invariant(const LayerSpec& spec, Device device, bool portable) {
  if (!spec.scheme.is_dense()) return true;
  try {
    const Linear layer(spec, device, {.portable = portable, .batch_invariant = true});
    return true;
  } catch (const Error& error) {
    if (error.code() != ErrorCode::unsupported) throw;
    return false;
  }
}

Gate random_gate(Dice& dice) {
  if (dice.one_in(3)) return {.limit = 7, .slope = 1.702F, .up_offset = 1};
  return {.activation = random_activation(dice),
          .limit = dice.one_in(4) ? 0.5F : std::numeric_limits<float>::infinity(),
          .up_offset = dice.one_in(8) ? -0.25F : 0};
}

}  // namespace

Seeds seeds_to_run(std::int64_t usual_count) {
  const char* variable = std::getenv("GARFISH_TEST_SEED");
  if (variable == nullptr) return {0, usual_count};
  const std::string text = variable;
  const std::size_t dash = text.find('-');
  const std::int64_t first = std::stoll(text.substr(0, dash));
  const std::int64_t last = dash == std::string::npos ? first : std::stoll(text.substr(dash + 1));
  if (last < first) throw std::invalid_argument("GARFISH_TEST_SEED ends before it starts");
  return {first, last - first + 1};
}

Activation random_activation(Dice& dice) {
  using enum Activation;
  return dice.pick({silu, silu, gelu, gelu_tanh, relu, relu2, none});
}

RmsNorm random_norm(Dice& dice, DType dtype, std::int64_t columns, Device device,
                    std::optional<Tensor>& weight) {
  const DType weight_dtype = dice.one_in(4) ? DType::f32 : dtype;
  weight = Tensor::random(weight_dtype, 1, columns, device, dice.bits());
  return {weight->view(), dice.pick({1e-6F, 0.5F}), dice.pick({0.0F, 1.0F})};
}

LayerSpec random_spec(Dice& dice, Device device) {
  LayerSpec spec{random_scheme(dice)};
  do {
    spec.outputs = random_side(dice, 32, 9);
    spec.inputs = random_side(dice, 128, 6);
  } while (16 * spec.outputs * spec.inputs > most_products(device));
  const bool is_dense = spec.scheme.is_dense();
  spec.activation_dtype = is_dense ? spec.scheme.dtype() : dice.pick({DType::f16, DType::bf16});
  spec.scale_dtype = is_dense ? spec.scheme.dtype()
                              : spec.scheme.scale_dtype(dice.pick({DType::f32, DType::f16, DType::bf16}));
  spec.has_bias = dice.one_in(2);
  spec.has_channel_scale = !is_dense && dice.one_in(4);
  spec.has_pre_scale = dice.one_in(4);
  if (spec.has_pre_scale && !dice.one_in(4)) spec.pre_scale_dtype = spec.activation_dtype;
  if (!is_dense && dice.one_in(8)) spec.order_length = spec.inputs + (dice.one_in(2) ? 0 : dice.below(200));
  if (dice.one_in(4)) {
    spec.outputs = round_up(spec.outputs, 2);
    spec.gate = random_gate(dice);
  }
  return spec;
}

LinearOptions random_options(Dice& dice, const LayerSpec& spec, Device device) {
  LinearOptions options{.dependent_launch = dice.one_in(2), .portable = dice.one_in(6)};
  options.batch_invariant = dice.one_in(12) && can_be_batch_invariant(spec, device, options.portable);
  if (dice.one_in(4)) options.cublas_workspace_size = dice.pick({0, 1 << 20});
  return options;
}

std::int64_t random_tokens(Dice& dice, const LayerSpec& spec, Device device) {
  // Each output's expectation takes 24 bytes, however few inputs there are.
  const std::int64_t row_products = spec.outputs * std::max<std::int64_t>(spec.inputs, 64);
  return 1 + (dice.size(4, 8) - 1) % detail::ceil_div(most_products(device), row_products);
}

Placement random_rows(Dice& dice, DType dtype, std::int64_t rows, std::int64_t columns) {
  const std::int64_t element_bytes = bit_width(dtype) / 8;
  const std::int64_t unit = dice.one_in(2) ? 16 / element_bytes : 1;
  const std::int64_t stride = dice.one_in(3) ? columns : round_up(columns, unit) + unit * dice.below(5);
  const std::int64_t offset = dice.one_in(2) ? 0 : unit * dice.below(16);
  return {Matrix(nullptr, dtype, {rows, columns}).with_row_stride(stride),
          static_cast<std::size_t>(offset * element_bytes)};
}

Placement random_strides(Dice& dice, DType dtype, std::int64_t rows, std::int64_t columns) {
  const bool is_transposed = dice.one_in(10);
  Placement placement =
      is_transposed ? random_rows(dice, dtype, columns, rows) : random_rows(dice, dtype, rows, columns);
  if (is_transposed) placement.shape = placement.shape.transposed();
  if (dice.one_in(16)) {
    placement.shape.row_stride *= 2;
    placement.shape.column_stride *= 2;
  }
  return placement;
}

}  // namespace garfish::testing
