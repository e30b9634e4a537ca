#pragma once

#include <cmath>
#include <cstdint>

#include "core/random.hpp"
#include "core/sizes.hpp"
#include "formats/input_rounding.hpp"
#include "garfish/linear.hpp"
#include "support/tensor.hpp"

namespace garfish::testing {

/// Random scales for an x that comes rounded: positive, and far apart from row to row.
class InputScales {
 public:
  InputScales(const LayerSpec& spec, std::int64_t tokens, bool swizzled, Device device)
      : rounding_(spec.scheme.input_rounding),
        tokens_(tokens),
        groups_(detail::ceil_div(spec.inputs, detail::rounding_group(rounding_, spec.inputs))),
        memory_(rounding_ == InputRounding::nvfp4 ? DType::e4m3 : DType::f32,
                detail::round_up(tokens, swizzled ? 128 : 1), detail::round_up(groups_, swizzled ? 4 : 1),
                scale_at, device) {}

  /// For `ForwardOptions::input_scales`, so absent if the layer's scale is static.
  [[nodiscard]] ConstMatrix view() const {
    if (rounding_ == InputRounding::fp8_static) return {};
    ConstMatrix scales = memory_.columns(0, groups_);
    scales.rows = tokens_;
    return scales;
  }

 private:
  static float scale_at(std::int64_t row, std::int64_t group) {
    return std::exp2(detail::random_normal(row, group) - static_cast<float>(row % 5));
  }

  InputRounding rounding_;
  std::int64_t tokens_;
  std::int64_t groups_;
  Tensor memory_;
};

}  // namespace garfish::testing
