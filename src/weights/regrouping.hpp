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

/// Cutting a layer that has an input order leaves each group with a different number of the `inputs`. This
/// pads each group's remainder to whole groups of a new size. Among the sizes that the scheme allows, it
/// takes the one that needs the least memory.
Regrouping regroup(const Scheme& scheme, std::span<const std::int32_t> order, Interval inputs);

}  // namespace garfish::detail
