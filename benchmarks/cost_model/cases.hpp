#pragma once

#include <algorithm>
#include <array>
#include <string_view>

#include "garfish/linear.hpp"

namespace garfish::costs {

/// A kind of layer whose times are recorded.
struct Case {
  std::string_view name;
  Scheme scheme;
  DType activation_dtype = DType::bf16;
  bool portable = false;
  /// One of so many problems is timed. The commoner a scheme is, the more it gets.
  int thinning = 1;

  [[nodiscard]] LayerSpec spec(std::int64_t outputs, std::int64_t inputs) const {
    const DType floats = scheme.weight_type == WeightType::fp8 ? DType::f32 : activation_dtype;
    return {scheme, outputs, inputs, activation_dtype, scheme.scale_dtype(floats)};
  }
};

inline bool uses_cublas(std::string_view tactic) {
  return tactic.find("cuBLASLt") != std::string_view::npos;
}

inline const auto& cases() {
  constexpr Scheme block_fp8{WeightType::fp8, 128, ZeroKind::symmetric, InputRounding::fp8_per_group, 128};
  static const auto all = std::to_array<Case>({
      {.name = "w4a16", .scheme = {}},
      {.name = "w4a16 zp", .scheme = {.zero_kind = ZeroKind::point}, .thinning = 2},
      {.name = "w4a16 f16", .scheme = {}, .activation_dtype = DType::f16, .thinning = 9},
      {.name = "w4a16 g32", .scheme = {.group_size = 32}, .thinning = 11},
      {.name = "w4a16 portable", .scheme = {}, .portable = true, .thinning = 5},
      {.name = "w8a16", .scheme = Scheme::parse("w8a16"), .thinning = 11},
      {.name = "w4a8", .scheme = Scheme::parse("w4a8"), .thinning = 7},
      {.name = "w4a8-fast", .scheme = Scheme::parse("w4a8-fast"), .thinning = 4},
      {.name = "fp8", .scheme = Scheme::parse("fp8"), .thinning = 3},
      {.name = "fp8 blocks", .scheme = block_fp8, .thinning = 3},
      {.name = "fp8a16", .scheme = Scheme::parse("fp8a16"), .thinning = 13},
      {.name = "mxfp4a16", .scheme = Scheme::parse("mxfp4a16"), .thinning = 13},
      {.name = "nvfp4a16", .scheme = Scheme::parse("nvfp4a16"), .thinning = 13},
      {.name = "bf16", .scheme = Scheme::parse("bf16"), .thinning = 11},
  });
  return all;
}

}  // namespace garfish::costs
