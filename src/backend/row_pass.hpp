#pragma once

#include <cstdint>

#include "formats/input_form.hpp"
#include "formats/input_rounding.hpp"
#include "garfish/norm.hpp"
#include "weights/finish.hpp"
#include "weights/layout.hpp"

namespace garfish::detail {

/// One pass over the rows of x, before a product or after one. Each row takes these steps in this order, and
/// skips those that are absent. The CPU's products do all the others themselves, so its passes have only the
/// residual and the norm.
struct RowPass {
  ConstMatrix x;
  GivenScales given_scales = {};  ///< Where x comes rounded.

  /// Where x holds outputs that a product left unfinished, in the order of the weights' rows.
  ConstMatrix bias = {};
  Finish finish = {};  ///< Its residual also serves before a norm.

  Matrix sum = {};  ///< Gets the rows with their residual, where a norm follows.
  RmsNorm norm = {};

  // What makes a layer's input of them.
  const float* pre_scale = nullptr;
  const std::int32_t* order = nullptr;
  InputRounding rounding = InputRounding::none;
  const LayerConstants* constants = nullptr;
  bool settled = true;  ///< No earlier work on the stream writes those.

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
