#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "garfish/scheme.hpp"
#include "weights/fields.hpp"

namespace garfish::detail {

/// The groups of some of a layer's inputs.
struct Regrouping {
  std::int32_t group_size = 0;
  std::vector<std::int32_t> order;    ///< As `Weights::input_order`, counting from the first of those inputs.
  std::vector<std::int64_t> sources;  ///< For each group, the one of the whole layer whose scale it has.
};

/// Each group of `order` keeps an uneven number of `inputs`. This pads what it keeps to whole groups of the
/// size, among those that the scheme allows, that takes the least memory.
Regrouping regroup(const Scheme& scheme, std::span<const std::int32_t> order, Interval inputs);

}  // namespace garfish::detail
