#pragma once

#include <cstdint>

#include "core/elements.hpp"
#include "core/host_device.hpp"
#include "formats/formats.hpp"
#include "garfish/linear.hpp"
#include "garfish/weights.hpp"

namespace garfish::detail {

/// `Weights` without their owners, so that kernels can take them, and with the meaning of each element.
struct WeightsView {
  Scheme scheme;
  ConstMatrix codes;
  ConstMatrix scales;
  ConstMatrix zeros;
  ConstMatrix pre_scale;
  ConstMatrix bias;
  ConstMatrix channel_scale;
  ConstMatrix input_order;
  float input_scale;

  /// Throws unless the parts fit each other and the scheme.
  explicit WeightsView(const Weights& weights);

  [[nodiscard]] constexpr std::int64_t outputs() const { return codes.rows; }
  [[nodiscard]] constexpr std::int64_t inputs() const { return codes.columns; }
  /// Inputs form groups by their positions, which are the inputs themselves unless there is an order.
  [[nodiscard]] constexpr std::int64_t positions() const {
    return input_order.data != nullptr ? input_order.columns : inputs();
  }
  [[nodiscard]] constexpr std::int64_t groups() const { return scheme.is_dense() ? 1 : scales.columns; }
  /// The code of a weight of zero, where there is no zero point.
  [[nodiscard]] constexpr int middle_code() const {
    return has_integer_codes(scheme) ? 1 << (scheme.weight_bits() - 1) : 0;
  }

  [[nodiscard]] constexpr std::int64_t group_of(std::int64_t position) const {
    return groups() == 1 ? 0 : static_cast<std::int32_t>(position) / scheme.group_size;
  }

  /// -1 for padding, which is also all past the last position. An order on a GPU may not have been checked.
  [[nodiscard]] GARFISH_HOST_DEVICE std::int64_t input_at(std::int64_t position) const {
    if (position >= positions()) return -1;
    if (input_order.data == nullptr) return position;
    const auto input = load<std::int32_t>(input_order.data, element_index(input_order, 0, position));
    return input >= 0 && input < inputs() ? input : -1;
  }

  /// Integer codes and zero points are read as unsigned, whichever way they are stored, and others as bits.
  [[nodiscard]] GARFISH_HOST_DEVICE int code(std::int64_t channel, std::int64_t input) const {
    return load_integer(codes, channel, input) + (is_signed_integer(codes.dtype) ? middle_code() : 0);
  }

  /// What the scale multiplies, given the group's zero point. A floating-point code is its own level.
  [[nodiscard]] GARFISH_HOST_DEVICE float level(std::int64_t channel, std::int64_t input, int zero) const {
    return has_integer_codes(scheme) ? static_cast<float>(code(channel, input) - zero)
                                     : load_float(codes, channel, input);
  }

  [[nodiscard]] GARFISH_HOST_DEVICE int zero_point(std::int64_t channel, std::int64_t group) const {
    if (scheme.zero_kind != ZeroKind::point) return middle_code();
    return load_integer(zeros, channel, group) + (is_signed_integer(zeros.dtype) ? middle_code() : 0);
  }

  [[nodiscard]] GARFISH_HOST_DEVICE bool zero_point_in_range(std::int64_t channel, std::int64_t group) const {
    const int zero = zero_point(channel, group);
    return scheme.zero_kind != ZeroKind::point || (zero >= 0 && zero < 2 * middle_code());
  }

  [[nodiscard]] GARFISH_HOST_DEVICE float scale(std::int64_t channel, std::int64_t group) const {
    if (scheme.is_dense()) return 1;
    if (scheme.group_outputs == Scheme::all_outputs) return load_float(scales, 0, group);
    return load_float(scales, static_cast<std::int32_t>(channel) / scheme.group_outputs, group);
  }

  [[nodiscard]] GARFISH_HOST_DEVICE bool scale_has_valid_sign(std::int64_t channel,
                                                              std::int64_t group) const {
    return scheme.weight_type != WeightType::nvfp4 || !(scale(channel, group) < 0);
  }

  [[nodiscard]] GARFISH_HOST_DEVICE float channel_scale_of(std::int64_t channel) const {
    return channel_scale.data != nullptr ? load_float(channel_scale, 0, channel) : 1.0F;
  }

  [[nodiscard]] GARFISH_HOST_DEVICE float offset(std::int64_t channel, std::int64_t group) const {
    return scheme.zero_kind == ZeroKind::offset ? load_float(zeros, channel, group) : 0.0F;
  }

  [[nodiscard]] GARFISH_HOST_DEVICE float bias_of(std::int64_t channel) const {
    return bias.data != nullptr ? load_float(bias, 0, channel) : 0.0F;
  }
};

/// Throws unless this version supports the scheme at this size.
void check_layer(const Scheme& scheme, std::int64_t outputs, std::int64_t inputs);

void check_activation(Activation activation);

/// Throws unless the formula is valid, and the number of outputs is even.
void check_gate(const Gate& gate, std::int64_t outputs);

/// `check_layer` for a scheme to quantize to.
void check_quantized_layer(const Scheme& scheme, std::int64_t outputs, std::int64_t inputs);

/// Throws unless scales of this type go with the scheme.
void check_scale_dtype(const Scheme& scheme, DType dtype);

/// Throws, naming the place, at a scale or offset that is not finite, a zero point out of range, or an order
/// that does not have each input once. All but the codes, pre-scale and bias must be on the host.
void check_group_values(const WeightsView& weights);

}  // namespace garfish::detail
