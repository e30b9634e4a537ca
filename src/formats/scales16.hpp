#pragma once

#include <cstddef>

#include "core/elements.hpp"
#include "core/host_device.hpp"
#include "formats/tile.hpp"

namespace garfish::detail {

/// The records of most formats, which start with each channel's scale in the activation type.
struct Scales16 {
  /// Rebasing multiplies all of a channel's scales by one power of two, so that the largest gets the exponent
  /// `largest_scale_exponent`. The channel's factor undoes that.
  static constexpr bool rebases_scales = true;
  static constexpr int record_scales = 1;  ///< Scales for each channel in a record.

  static GARFISH_HOST_DEVICE void store_scale(std::byte* record, TilePosition position, DType dtype,
                                              float scale) {
    store_float(record, dtype, position.channel, scale);
  }
  static GARFISH_HOST_DEVICE float load_scale(const std::byte* record, TilePosition position, DType dtype) {
    return load_float(record, dtype, position.channel);
  }
};

}  // namespace garfish::detail
