#pragma once

#include <optional>

#include "garfish/linear.hpp"

namespace garfish::detail {

/// What a layer's work takes at a device's usual rates.
struct Floor {
  double reading_us;  ///< For its weights.
  double row_us;      ///< For the arithmetic of one row.
};

/// Nothing where the rates are not known.
std::optional<Floor> floor_of(const LayerSpec& spec, Device device);

}  // namespace garfish::detail
