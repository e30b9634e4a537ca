#include "weights/view.hpp"

#include <algorithm>
#include <cmath>
#include <span>
#include <string>
#include <vector>

#include "core/errors.hpp"
#include "core/matrix_checks.hpp"
#include "core/sizes.hpp"
#include "formats/input_rounding.hpp"
#include "weights/scans.hpp"

namespace garfish::detail {
namespace {

void check_group_size(const Scheme& scheme, std::span<const std::int32_t> sizes) {
  if (std::ranges::find(sizes, scheme.group_size) != sizes.end()) return;
  std::string choices;
  for (const std::int32_t size : sizes) {
    if (size != sizes.front()) choices += size == sizes.back() ? " or " : ", ";
    choices += size == Scheme::whole_row ? "a whole row" : std::to_string(size);
  }
  fail(ErrorCode::unsupported, "group size ", scheme.group_size, " is not supported for ", scheme.name(),
       "; use ", choices);
}

void check_groups(const Scheme& scheme) {
  const auto check_size = [&]<class Format>(Format) { check_group_size(scheme, Format::group_sizes); };
  if (is_tiled(scheme)) with_format(scheme.weight_type, check_size);
  if (scheme.weight_type == WeightType::fp8) check_size(Fp8{});
  require(scheme.group_outputs == 1 || (scheme.weight_type == WeightType::fp8 && scheme.group_outputs >= 0),
          "the outputs of ", scheme.name(), " weights cannot share scales in groups of ",
          scheme.group_outputs);
}

void check_input_rounding(const Scheme& scheme) {
  const InputRounding rounding = scheme.input_rounding;
  require(rounding >= InputRounding::none && rounding <= InputRounding::fp8_per_group_pow2,
          "unknown input rounding ", static_cast<int>(rounding));
  const WeightType type = scheme.weight_type;
  if (rounds_to_fp8(rounding) && stored_type(type) != WeightType::int4 && type != WeightType::fp8)
    fail(ErrorCode::unsupported, "only int4 and fp8 weights take FP8 activations");
  if (type == WeightType::int4_fast && !rounds_to_fp8(rounding))
    fail(ErrorCode::unsupported, "w4a8-fast needs FP8 activations; for 16-bit ones use w4a16");
  if (rounding == InputRounding::nvfp4 && type != WeightType::nvfp4)
    fail(ErrorCode::unsupported, "only nvfp4 weights take NVFP4 activations");
}

void check_codes_and_scales(const WeightsView& weights) {
  const Scheme& scheme = weights.scheme;
  const DType dtype = weights.codes.dtype;
  if (has_integer_codes(scheme)) {
    require(dtype == scheme.dtype() || (is_signed_integer(dtype) && bit_width(dtype) == scheme.weight_bits()),
            "Weights::codes is ", name(dtype), " but the scheme has ", scheme.weight_bits(), "-bit integers");
  } else {
    check_dtype("Weights::codes", weights.codes, scheme.dtype());
  }
  if (scheme.is_dense()) {
    require(weights.scales.data == nullptr, "Weights::scales is given but the scheme is dense");
    require(weights.channel_scale.data == nullptr && weights.input_order.data == nullptr,
            "dense weights cannot have a channel scale or an input order");
    return;
  }
  check_matrix("Weights::scales", weights.scales, scheme.scale_rows(weights.outputs()),
               scheme.group_count(weights.positions()), weights.codes.device);
  check_scale_dtype(scheme, weights.scales.dtype);
}

void check_order_values(const WeightsView& weights) {
  const ConstMatrix& order = weights.input_order;
  std::vector<bool> seen(static_cast<std::size_t>(weights.inputs()));
  std::int64_t count = 0;
  for (std::int64_t position = 0; position < order.columns; ++position) {
    const auto input = load<std::int32_t>(order.data, element_index(order, 0, position));
    if (input == -1) continue;
    require(input >= 0 && input < weights.inputs(), "Weights::input_order has ", input, " at ", position,
            ", but there are ", weights.inputs(), " inputs");
    require(!seen[input], "Weights::input_order has input ", input, " twice");
    seen[input] = true;
    ++count;
  }
  require(count == weights.inputs(), "Weights::input_order lacks ", weights.inputs() - count,
          " of the inputs");
}

}  // namespace

void check_scale_dtype(const Scheme& scheme, DType dtype) {
  const DType needed = scheme.scale_dtype(DType::f32);
  require(is_float(needed) ? is_float(dtype) : dtype == needed, "scales are ", name(dtype), " but must be ",
          is_float(needed) ? "f32, f16 or bf16" : name(needed));
}

void check_layer(const Scheme& scheme, std::int64_t outputs, std::int64_t inputs) {
  require(
      is_tiled(scheme) || (scheme.weight_type >= WeightType::f32 && scheme.weight_type <= WeightType::fp8),
      "unknown weight type ", static_cast<int>(scheme.weight_type));
  require(scheme.zero_kind >= ZeroKind::symmetric && scheme.zero_kind <= ZeroKind::offset,
          "unknown kind of zero ", static_cast<int>(scheme.zero_kind));
  check_input_rounding(scheme);
  require(has_integer_codes(scheme) || scheme.zero_kind == ZeroKind::symmetric,
          scheme.is_dense() ? "dense" : "floating-point", " weights cannot have zeros");
  check_groups(scheme);
  require(outputs >= 1 && outputs <= max_layer_dimension && inputs >= 1 && inputs <= max_layer_dimension,
          "a layer has ", outputs, " outputs and ", inputs, " inputs, but each must be from 1 to ",
          max_layer_dimension);
}

void check_activation(Activation activation) {
  require(activation >= Activation::none && activation <= Activation::relu2, "unknown activation ",
          static_cast<int>(activation));
}

void check_gate(const Gate& gate, std::int64_t outputs) {
  require(outputs % 2 == 0, "a gated layer has ", outputs,
          " outputs, but needs as many for up as for the gate");
  check_activation(gate.activation);
  require(gate.limit > 0, "a gate's limit must be positive");
  require(std::isfinite(gate.up_offset), "a gate's up_offset must be finite");
  require(std::isfinite(gate.slope) && gate.slope > 0, "a gate's slope must be positive and finite");
  require(gate.slope == 1 || gate.activation == Activation::silu, "only a gate with SiLU takes a slope");
}

void check_quantized_layer(const Scheme& scheme, std::int64_t outputs, std::int64_t inputs) {
  check_layer(scheme, outputs, inputs);
  require(!scheme.is_dense(), "cannot quantize to ", scheme.name(), ", which is dense");
}

WeightsView::WeightsView(const Weights& weights)
    : scheme(weights.scheme),
      codes(weights.codes),
      scales(weights.scales),
      zeros(weights.zeros),
      pre_scale(weights.pre_scale),
      bias(weights.bias),
      channel_scale(weights.channel_scale),
      input_order(weights.input_order),
      input_scale(uses_input_scale(scheme.input_rounding) ? weights.input_scale : 1) {
  check_layer(scheme, outputs(), inputs());
  if (weights.gate) check_gate(*weights.gate, outputs());
  const Device device = codes.device;
  check_matrix("Weights::codes", codes, outputs(), inputs(), device);
  if (input_order.data != nullptr) {
    require(positions() >= inputs() && positions() <= max_layer_dimension, "Weights::input_order has ",
            positions(), " entries, but must have from ", inputs(), " to ", max_layer_dimension);
    check_matrix("Weights::input_order", input_order, 1, positions(), device);
    check_dtype("Weights::input_order", input_order, DType::int32);
  }
  check_codes_and_scales(*this);
  require(input_scale == 0 || (std::isnormal(input_scale) && input_scale > 0),
          "Weights::input_scale must be positive and finite");

  if (scheme.zero_kind == ZeroKind::symmetric) {
    require(zeros.data == nullptr, "Weights::zeros is given but the scheme is symmetric");
  } else {
    const DType point_dtype = is_signed_integer(codes.dtype) ? DType::int8 : DType::uint8;
    check_matrix("Weights::zeros", zeros, outputs(), groups(), device);
    check_dtype("Weights::zeros", zeros, scheme.zero_kind == ZeroKind::point ? point_dtype : scales.dtype);
  }
  if (pre_scale.data != nullptr) {
    check_matrix("Weights::pre_scale", pre_scale, 1, inputs(), device);
    check_float("Weights::pre_scale", pre_scale);
  }
  if (channel_scale.data != nullptr) {
    check_matrix("Weights::channel_scale", channel_scale, 1, outputs(), device);
    check_float("Weights::channel_scale", channel_scale);
  }
  if (bias.data != nullptr) {
    check_matrix("Weights::bias", bias, 1, outputs(), device);
    check_float("Weights::bias", bias);
    if (scheme.is_dense()) check_dtype("Weights::bias", bias, codes.dtype);
  }
}

void check_group_values(const WeightsView& weights) {
  if (weights.scheme.is_dense()) return;
  if (weights.input_order.data != nullptr) check_order_values(weights);
  // Looking at each value by itself takes far longer than packing, so that is only done where a scan leaves
  // doubt.
  if (are_plain_scales(weights.scales) && are_plain_scales(weights.channel_scale) &&
      are_plain_zeros(weights.zeros, weights.scheme.weight_bits()))
    return;
  for (std::int64_t channel = 0; channel < weights.outputs(); ++channel) {
    require(std::isfinite(weights.channel_scale_of(channel)), "the channel scale of output ", channel,
            " is not finite");
    for (std::int64_t group = 0; group < weights.groups(); ++group) {
      require(std::isfinite(weights.scale(channel, group)) && std::isfinite(weights.offset(channel, group)),
              "the scale or offset of output ", channel, ", group ", group, " is not finite");
      require(weights.scale_has_valid_sign(channel, group), "the scale of output ", channel, ", group ",
              group, " is negative");
      require(weights.zero_point_in_range(channel, group), "the zero point of output ", channel, ", group ",
              group, " is outside the range of the codes");
    }
  }
}

}  // namespace garfish::detail
