#pragma once

#include <cstdint>

#include "core/elements.hpp"
#include "core/host_device.hpp"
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

  /// Throws unless the parts fit each other and the scheme.
  explicit WeightsView(const Weights& weights);

  [[nodiscard]] constexpr std::int64_t outputs() const { return codes.rows; }
  [[nodiscard]] constexpr std::int64_t inputs() const { return codes.columns; }
  [[nodiscard]] constexpr std::int64_t groups() const { return scheme.is_dense() ? 1 : scales.columns; }
  [[nodiscard]] constexpr int middle_code() const {
    return scheme.is_dense() ? 0 : 1 << (scheme.weight_bits() - 1);
  }

  [[nodiscard]] constexpr std::int64_t group_of(std::int64_t input) const {
    return groups() == 1 ? 0 : static_cast<std::int32_t>(input) / scheme.group_size;
  }

  /// Codes and zero points are read as unsigned, whichever way they are stored.
  [[nodiscard]] GARFISH_HOST_DEVICE int code(std::int64_t channel, std::int64_t input) const {
    return load_integer(codes, channel, input) + (is_signed_integer(codes.dtype) ? middle_code() : 0);
  }

  /// What the scale multiplies, given the group's zero point. A dense weight is its own level.
  [[nodiscard]] GARFISH_HOST_DEVICE float level(std::int64_t channel, std::int64_t input, int zero) const {
    return scheme.is_dense() ? load_float(codes, channel, input)
                             : static_cast<float>(code(channel, input) - zero);
  }

  [[nodiscard]] GARFISH_HOST_DEVICE int zero_point(std::int64_t channel, std::int64_t group) const {
    if (scheme.zero_kind != ZeroKind::point) return middle_code();
    return load_integer(zeros, channel, group) + (is_signed_integer(zeros.dtype) ? middle_code() : 0);
  }

  [[nodiscard]] GARFISH_HOST_DEVICE bool zero_point_in_range(std::int64_t channel, std::int64_t group) const {
    const int zero = zero_point(channel, group);
    return zero >= 0 && zero < 2 * middle_code();
  }

  [[nodiscard]] GARFISH_HOST_DEVICE float scale(std::int64_t channel, std::int64_t group) const {
    return scheme.is_dense() ? 1.0F : load_float(scales, channel, group);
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

/// `check_layer` for a scheme to quantize to.
void check_quantized_layer(const Scheme& scheme, std::int64_t outputs, std::int64_t inputs);

/// Throws, naming the place, at a scale or offset that is not finite or a zero point out of range.
/// The scales and zeros must be on the host.
void check_group_values(const WeightsView& weights);

}  // namespace garfish::detail
