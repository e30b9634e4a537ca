#pragma once

#include "core/host_device.hpp"
#include "formats/fp4.hpp"
#include "formats/integer.hpp"
#include "formats/row_major.hpp"
#include "garfish/scheme.hpp"

namespace garfish::detail {

/// Whether the weights lie in tiles, in the order of register fragments.
constexpr bool is_tiled(const Scheme& scheme) {
  return !scheme.is_dense() && scheme.weight_type != WeightType::fp8;
}

constexpr bool has_integer_codes(const Scheme& scheme) {
  return scheme.weight_type == WeightType::int4 || scheme.weight_type == WeightType::int8;
}

/// Calls `function` with a value of the format's type. This is the list of tiled formats.
template <class Function>
GARFISH_HOST_DEVICE decltype(auto) with_format(WeightType type, const Function& function) {
  switch (type) {
    case WeightType::int4: return function(Int4{});
    case WeightType::nvfp4: return function(Nvfp4{});
    case WeightType::mxfp4: return function(Mxfp4{});
    default: return function(Int8{});
  }
}

}  // namespace garfish::detail
