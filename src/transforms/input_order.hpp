#pragma once

#include <cstdint>
#include <numeric>
#include <vector>

#include "core/elements.hpp"
#include "devices/backends.hpp"
#include "garfish/weights.hpp"

namespace garfish::detail {

/// The order of a layer on any device, which is 0, 1, 2 and so on if it has none. Waits.
inline std::vector<std::int32_t> input_order_of(const Weights& weights, Stream stream) {
  ConstMatrix given = weights.input_order;
  const Buffer memory = move_to(given, Device::cpu(), stream);
  std::vector<std::int32_t> order(given.data != nullptr ? given.columns : weights.inputs());
  std::iota(order.begin(), order.end(), 0);
  if (given.data != nullptr) {
    for (std::int32_t& input : order) input = load<std::int32_t>(given.data, element_index(given, 0, input));
  }
  return order;
}

}  // namespace garfish::detail
