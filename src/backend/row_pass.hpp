#pragma once

#include <cstdint>

#include "formats/input_form.hpp"
#include "formats/input_rounding.hpp"
#include "garfish/norm.hpp"
#include "weights/finish.hpp"
#include "weights/layout.hpp"

namespace garfish::detail {

/// One pass over the rows of x, before a product or after one. Each row takes these steps in this order, and
/// skips those that are absent. On the CPU a pass has only the residual and the norm, since its products do
/// the other steps themselves.
struct RowPass {
  ConstMatrix x;
  GivenScales given_scales = {};  ///< Only when x is rounded already.

  /// Only when x holds outputs that a product left unfinished. They are in the order of the weights' rows.
  ConstMatrix bias = {};
  Finish finish = {};  ///< With a norm, only its residual is used, and is added first.

  Matrix sum = {};  ///< Gets the rows with their residual, where a norm follows.
  RmsNorm norm = {};

  // The steps that turn the rows into a layer's input.
  const float* pre_scale = nullptr;
  const std::int32_t* order = nullptr;
  InputRounding rounding = InputRounding::none;
  const LayerConstants* constants = nullptr;
  bool settled = true;  ///< No earlier work on the stream writes the pre-scale, the order or the constants.

  Matrix to;  ///< With contiguous rows. Columns past those of the result get zeros.
  Encoding encoding = Encoding::floats;
  float* token_scales = nullptr;
  float* group_scales = nullptr;  ///< [input tile][token], with M rounded up to `group_token_multiple`.

  [[nodiscard]] constexpr bool has_norm() const { return norm.weight.data != nullptr; }
};

/// Whether a product that takes this form needs a row pass even for aligned rows with no norm.
constexpr bool always_needs_row_pass(const LayerSpec& spec, InputForm form) {
  return (spec.has_pre_scale && !form.applies_pre_scale) || spec.order_length > 0 ||
         spec.scheme.input_rounding != InputRounding::none;
}

}  // namespace garfish::detail
