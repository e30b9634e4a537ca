#pragma once

#include <array>
#include <cstdint>

#include "core/elements.hpp"
#include "core/float8.hpp"
#include "core/host_device.hpp"
#include "garfish/quantizer.hpp"
#include "quantizer/grid.hpp"
#include "weights/view.hpp"

namespace garfish::detail {

/// `Quantizer::round`. An item is one output, whose row of codes shares no byte with another's.
struct RoundWithFeedback {
  WeightsView weights;
  Matrix codes;  ///< Those of `weights`.
  ConstMatrix inputs;
  ConstMatrix values;
  ConstMatrix feedback;
  Matrix errors;

  [[nodiscard]] constexpr std::int64_t count() const { return weights.outputs(); }

  GARFISH_HOST_DEVICE void operator()(std::int64_t channel) const {
    const auto steps = static_cast<int>(inputs.columns);
    std::array<float, Quantizer::max_inputs> carried;
    for (int step = 0; step < steps; ++step) carried[step] = load_float(errors, channel, step);
    for (int step = 0; step < steps; ++step) {
      const auto input = load<std::int32_t>(inputs.data, element_index(inputs, 0, step));
      const float value = load_float(values, channel, step);
      const bool exists = input >= 0 && input < weights.inputs();
      const float error = exists ? value - store_nearest(channel, input, value + carried[step]) : 0;
      store_float(errors, channel, step, error);
      const std::int64_t row = step * feedback.row_stride;
      for (int later = step + 1; later < steps; ++later)
        carried[later] += error * load<float>(feedback.data, row + later);
    }
  }

 private:
  /// Returns the value that the code stands for.
  [[nodiscard]] GARFISH_HOST_DEVICE float store_nearest(std::int64_t channel, std::int64_t input,
                                                        float target) const {
    const std::int64_t group = weights.group_of(input);
    const float scale = weights.scale(channel, group) * weights.channel_scale_of(channel);
    const int zero = weights.zero_point(channel, group);
    const Grid grid{scale, divisor_for(scale), weights.offset(channel, group), static_cast<float>(zero)};
    int code = 0;
    if (has_integer_codes(weights.scheme)) {
      code = zero + grid.level(target, static_cast<float>(2 * weights.middle_code() - 1));
    } else {
      const float quotient = target / grid.divisor;
      code = codes.dtype == DType::e4m3 ? E4m3::from(quotient).bits : E2m1::from(quotient).bits;
    }
    store_code(element_index(codes, channel, input), code);
    return weights.level(channel, input, zero) * scale + grid.offset;
  }

  GARFISH_HOST_DEVICE void store_code(std::int64_t index, int code) const {
    if (bit_width(codes.dtype) == 4) {
      const int shift = static_cast<int>(index % 2) * 4;
      index /= 2;
      code = (load<std::uint8_t>(codes.data, index) & 0xF0 >> shift) | code << shift;
    }
    store(codes.data, index, static_cast<std::uint8_t>(code));
  }
};

}  // namespace garfish::detail
