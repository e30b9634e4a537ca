#pragma once

namespace garfish::detail {

/// How a product's activations are stored.
enum class Encoding {
  /// The caller's own, with any strides. The product itself applies the pre-scale, the order and the
  /// rounding.
  as_given,
  /// The activation type. A rounded activation is stored as its level, times its group's scale over the
  /// token's scale.
  floats,
  fp8,
  /// FP8 with each 16 inputs in the order 0, 8, 1, 9, 2, 10 and so on, which is the order in which masks
  /// extract codes from a word of `Int4`.
  interleaved_fp8,
};

/// How a product takes its activations. Unless they are `as_given`, they lie in aligned rows, by position.
struct InputForm {
  Encoding encoding = Encoding::floats;
  bool applies_pre_scale = false;   ///< The product applies it, so the row pass must not.
  bool needs_token_scales = false;  ///< The product needs them even if each is 1.

  [[nodiscard]] constexpr bool is_fp8() const {
    return encoding == Encoding::fp8 || encoding == Encoding::interleaved_fp8;
  }
};

/// A row pass pads the rows that it makes for a product with zeros, to a multiple of this.
inline constexpr int position_multiple = 16;
/// Scales for groups of FP8 activations are [input tile][token], with M rounded up to a multiple of this.
inline constexpr int group_token_multiple = 4;

}  // namespace garfish::detail
