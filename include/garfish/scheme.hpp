#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "garfish/export.h"
#include "garfish/matrix.hpp"

namespace garfish {

enum class WeightType : std::int32_t {
  int4 = 0,
  int8 = 1,
  f32 = 2,
  f16 = 3,
  bf16 = 4,
  tf32 = 5,   ///< f32, where a product may keep only 11 bits of each weight and activation.
  fp8 = 6,    ///< e4m3, in groups of 128 or more.
  nvfp4 = 7,  ///< e2m1 in groups of 16, with e4m3 scales.
  mxfp4 = 8,  ///< e2m1 in groups of 32, with e8m0 scales.
  /// int4 beside FP8 activations, where a product may round each scaled weight to e4m3, and keep only 14 bits
  /// of its sums.
  int4_fast = 9,
};

/// How a group of codes is placed around zero. `q` is a code less the middle of its type's range.
enum class ZeroKind : std::int32_t {
  symmetric = 0,  ///< weight = q * scale
  point = 1,      ///< weight = (code - zero) * scale, with an integer zero in the range of the codes
  offset = 2,     ///< weight = q * scale + zero, with a real zero
};

/// What activations are rounded to before they are multiplied; docs/numerics.md has the formulas.
/// FP8 goes with int4 and fp8 weights, and NVFP4 with nvfp4 ones.
enum class InputRounding : std::int32_t {
  none = 0,
  fp8_static = 1,          ///< With the scale `Weights::input_scale`.
  fp8_per_token = 2,       ///< With a scale from each row's largest magnitude.
  fp8_per_group = 3,       ///< The same for each 128 inputs of a row.
  nvfp4 = 4,               ///< With an e4m3 scale for each 16 inputs of a row, times `Weights::input_scale`.
  fp8_per_group_pow2 = 5,  ///< As `fp8_per_group`, with each scale rounded up to a power of two.
};

/// What a layer's numbers mean.
struct GARFISH_API Scheme {
  static constexpr std::int32_t whole_row = 0;
  static constexpr std::int32_t all_outputs = 0;

  WeightType weight_type = WeightType::int4;
  /// Consecutive inputs that share a scale: 16, 32, 64, 128, 256 or `whole_row`. A row's last group may be
  /// short. Dense schemes ignore it.
  std::int32_t group_size = 128;
  ZeroKind zero_kind = ZeroKind::symmetric;  ///< Only integer weights can be asymmetric.
  InputRounding input_rounding = InputRounding::none;
  /// Consecutive outputs that share their scales, or `all_outputs`. Only fp8 can have more than 1.
  std::int32_t group_outputs = 1;

  /// Reads "w4a16", "w8a16", "w4a8" or "w4a8-fast", giving symmetric groups of 128; "fp8" or "fp8a16", giving
  /// a scale for each output; "nvfp4", "nvfp4a16" or "mxfp4a16"; or a dense "f32", "tf32", "f16" or "bf16".
  /// FP8 activations are scaled per token.
  static Scheme parse(std::string_view name);
  /// As `parse` reads it.
  [[nodiscard]] std::string name() const;
  /// For people, such as "w4a16 g128 zp" or "fp8 128x128 x-g128". FP8 activations are scaled per token unless
  /// it says how.
  [[nodiscard]] std::string description() const;

  /// The type of dense weights, or of codes. Integer ones are unsigned.
  [[nodiscard]] constexpr DType dtype() const {
    switch (weight_type) {
      case WeightType::int4:
      case WeightType::int4_fast: return DType::uint4;
      case WeightType::int8: return DType::uint8;
      case WeightType::f16: return DType::f16;
      case WeightType::bf16: return DType::bf16;
      case WeightType::fp8: return DType::e4m3;
      case WeightType::nvfp4:
      case WeightType::mxfp4: return DType::e2m1;
      default: return DType::f32;
    }
  }
  /// The type of scales: the one that FP4 weights fix, or else `floats`.
  [[nodiscard]] constexpr DType scale_dtype(DType floats) const {
    if (weight_type == WeightType::nvfp4) return DType::e4m3;
    return weight_type == WeightType::mxfp4 ? DType::e8m0 : floats;
  }
  [[nodiscard]] constexpr int weight_bits() const { return bit_width(dtype()); }
  /// Whether weights are plain numbers, with no scales.
  [[nodiscard]] constexpr bool is_dense() const { return weight_bits() >= 16; }
  /// Groups in a row of `inputs` weights.
  [[nodiscard]] constexpr std::int64_t group_count(std::int64_t inputs) const {
    return group_size == whole_row || is_dense() ? 1 : (inputs + group_size - 1) / group_size;
  }

  /// Rows of scales for this many outputs.
  [[nodiscard]] constexpr std::int64_t scale_rows(std::int64_t outputs) const {
    return group_outputs == all_outputs ? 1 : (outputs + group_outputs - 1) / group_outputs;
  }

  friend constexpr bool operator==(const Scheme&, const Scheme&) = default;
};

}  // namespace garfish
