#include "weights/view.hpp"

#include <bit>
#include <cmath>

#include "core/errors.hpp"
#include "core/matrix_checks.hpp"
#include "core/sizes.hpp"

namespace garfish::detail {

void check_layer(const Scheme& scheme, std::int64_t outputs, std::int64_t inputs) {
  require(scheme.weight_type >= WeightType::int4 && scheme.weight_type <= WeightType::tf32,
          "unknown weight type ", static_cast<int>(scheme.weight_type));
  require(scheme.zero_kind >= ZeroKind::symmetric && scheme.zero_kind <= ZeroKind::offset,
          "unknown kind of zero ", static_cast<int>(scheme.zero_kind));
  require(!scheme.is_dense() || scheme.zero_kind == ZeroKind::symmetric, "dense weights cannot have zeros");
  const std::int32_t group = scheme.group_size;
  if (!scheme.is_dense() && group != Scheme::whole_row &&
      (group < 16 || group > 256 || !std::has_single_bit(static_cast<std::uint32_t>(group)))) {
    fail(ErrorCode::unsupported, "group size ", group,
         " is not supported; use 16, 32, 64, 128, 256 or a whole row");
  }
  require(outputs >= 1 && outputs <= max_layer_dimension && inputs >= 1 && inputs <= max_layer_dimension,
          "a layer has ", outputs, " outputs and ", inputs, " inputs, but each must be from 1 to ",
          max_layer_dimension);
}

void check_quantized_layer(const Scheme& scheme, std::int64_t outputs, std::int64_t inputs) {
  check_layer(scheme, outputs, inputs);
  require(!scheme.is_dense(), "cannot quantize to ", scheme.name(), ", which is dense; use w4a16 or w8a16");
}

WeightsView::WeightsView(const Weights& weights)
    : scheme(weights.scheme),
      codes(weights.codes),
      scales(weights.scales),
      zeros(weights.zeros),
      pre_scale(weights.pre_scale),
      bias(weights.bias) {
  check_layer(scheme, outputs(), inputs());
  const Device device = codes.device;
  check_matrix("Weights::codes", codes, outputs(), inputs(), device);
  if (scheme.is_dense()) {
    check_dtype("Weights::codes", codes, scheme.dtype());
    require(scales.data == nullptr, "Weights::scales is given but the scheme is dense");
  } else {
    require(!is_float(codes.dtype) && bit_width(codes.dtype) == scheme.weight_bits(), "Weights::codes is ",
            name(codes.dtype), " but the scheme has ", scheme.weight_bits(), "-bit integers");
    check_matrix("Weights::scales", scales, outputs(), scheme.group_count(inputs()), device);
    check_float("Weights::scales", scales);
  }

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
  if (bias.data != nullptr) {
    check_matrix("Weights::bias", bias, 1, outputs(), device);
    check_float("Weights::bias", bias);
    if (scheme.is_dense()) check_dtype("Weights::bias", bias, codes.dtype);
  }
}

void check_group_values(const WeightsView& weights) {
  if (weights.scheme.is_dense()) return;
  for (std::int64_t channel = 0; channel < weights.outputs(); ++channel) {
    for (std::int64_t group = 0; group < weights.groups(); ++group) {
      require(std::isfinite(weights.scale(channel, group)) && std::isfinite(weights.offset(channel, group)),
              "the scale or offset of output ", channel, ", group ", group, " is not finite");
      require(weights.zero_point_in_range(channel, group), "the zero point of output ", channel, ", group ",
              group, " is outside the range of the codes");
    }
  }
}

}  // namespace garfish::detail
