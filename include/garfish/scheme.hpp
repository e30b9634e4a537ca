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
  tf32 = 5,  ///< f32, where a product may keep only 11 bits of each weight and activation.
};

/// How a group of codes is placed around zero. `q` is a code less the middle of its type's range.
enum class ZeroKind : std::int32_t {
  symmetric = 0,  ///< weight = q * scale
  point = 1,      ///< weight = (code - zero) * scale, with an integer zero in the range of the codes
  offset = 2,     ///< weight = q * scale + zero, with a real zero
};

/// What a layer's numbers mean.
struct GARFISH_API Scheme {
  static constexpr std::int32_t whole_row = 0;

  WeightType weight_type = WeightType::int4;
  /// Consecutive inputs that share a scale: 16, 32, 64, 128, 256 or `whole_row`. A row's last group may be
  /// short. Dense schemes ignore it.
  std::int32_t group_size = 128;
  ZeroKind zero_kind = ZeroKind::symmetric;

  /// Reads "w4a16" or "w8a16", giving symmetric groups of 128, or a dense "f32", "tf32", "f16" or "bf16".
  static Scheme parse(std::string_view name);
  /// As `parse` reads it.
  [[nodiscard]] std::string name() const;

  /// The type of dense weights, or of unsigned codes.
  [[nodiscard]] constexpr DType dtype() const {
    switch (weight_type) {
      case WeightType::int4: return DType::uint4;
      case WeightType::int8: return DType::uint8;
      case WeightType::f16: return DType::f16;
      case WeightType::bf16: return DType::bf16;
      default: return DType::f32;
    }
  }
  [[nodiscard]] constexpr int weight_bits() const { return bit_width(dtype()); }
  /// Whether weights are plain numbers, with no scales.
  [[nodiscard]] constexpr bool is_dense() const { return weight_bits() >= 16; }
  /// Groups in a row of `inputs` weights.
  [[nodiscard]] constexpr std::int64_t group_count(std::int64_t inputs) const {
    return group_size == whole_row || is_dense() ? 1 : (inputs + group_size - 1) / group_size;
  }

  friend constexpr bool operator==(const Scheme&, const Scheme&) = default;
};

}  // namespace garfish
