#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "core/sizes.hpp"
#include "garfish/linear.hpp"

namespace garfish::detail {

/// One call of `Linear::forward`, already checked, with at least one token.
struct Call {
  const std::byte* packed;
  bool settled;  ///< No earlier work on the stream writes to `packed`.
  ConstMatrix x;
  Matrix y;
  ForwardOptions options = {};
  std::byte* workspace = nullptr;  ///< Aligned to `workspace_alignment`, and as large as the pipeline asks.
  bool dependent_launch;
  Stream stream;

  /// The same call for some of the tokens. With swizzled scales, `first` is a multiple of 128.
  [[nodiscard]] Call row_range(std::int64_t first, std::int64_t count) const {
    Call part = *this;
    ForwardOptions& given = part.options;
    if (given.swizzled_scales) given.input_scales.row_stride = round_up(given.input_scales.columns, 4);
    const auto narrow = [=](auto& matrix) {
      if (matrix.data != nullptr) matrix = matrix.row_range(first, count);
    };
    for (ConstMatrix* read : {&part.x, &given.input_scales, &given.input_residual, &given.residual})
      narrow(*read);
    for (Matrix* written : {&part.y, &given.input_sum, &given.normed}) narrow(*written);
    return part;
  }

  template <class Function>
  void for_each_part(std::int64_t tokens, const Function& function) const {
    for (std::int64_t first = 0; first < x.rows; first += tokens)
      function(row_range(first, std::min(tokens, x.rows - first)));
  }
};

}  // namespace garfish::detail
