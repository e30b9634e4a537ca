#pragma once

#include <cmath>
#include <cstdint>

#include "core/elements.hpp"
#include "core/float8.hpp"
#include "core/host_device.hpp"
#include "weights/view.hpp"

namespace garfish::detail {

/// The reference for how a product of `WeightType::int4_fast` rounds the weights of one channel, if it does.
class FastRounding {
 public:
  /// `dtype` is that of the activations.
  GARFISH_HOST_DEVICE FastRounding(const WeightsView& layer, DType dtype, std::int64_t channel)
      : dtype_(dtype) {
    float largest = 0;
    for (std::int64_t group = 0; group < layer.groups(); ++group)
      largest = std::fmax(largest, std::fabs(layer.scale(channel, group)));
    if (dtype == DType::bf16) largest = round_to(dtype, largest);
    const int exponent = static_cast<int>(bits_of(largest) >> 23) - 127;
    unit_ = std::ldexp(1.0, exponent - (dtype == DType::f16 ? 2 : 3));
  }

  /// What the weight `level * scale` becomes.
  [[nodiscard]] GARFISH_HOST_DEVICE double operator()(float level, double scale) const {
    // A scale is rounded near the top of f16's range, where it stays clear of the subnormals.
    const float rounded_scale = round_to(dtype_, static_cast<float>(scale / unit_ * 0x1p12)) * 0x1p-12F;
    return E4m3::from(round_to(DType::f16, level * rounded_scale)).to_float() * unit_;
  }

  [[nodiscard]] constexpr double least_normal_weight() const { return E4m3::least_normal * unit_; }

 private:
  DType dtype_;
  /// The power of two that an e4m3 of 1 stands for. The largest scale is 8 to 16 of it in bf16, and 4 to 8 in
  /// f16, so that no weight passes e4m3's 448.
  double unit_ = 1;
};

}  // namespace garfish::detail
