#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "core/elements.hpp"
#include "core/host_device.hpp"
#include "quantizer/grid.hpp"

namespace garfish::detail {

/// The quantizer takes weights a run at a time, which is the smallest group.
inline constexpr int run_inputs = 16;

template <class Value>
using WeightRun = std::array<Value, run_inputs>;

/// The weights of one group, in a dense matrix of `Element`s.
template <class Element>
struct DenseGroup {
  const void* data;
  std::int64_t first;
  std::int64_t stride;
  int size;
  const float* importance = nullptr;  ///< How much each weight's squared error counts, unless all do alike.

  GARFISH_HOST_DEVICE float operator[](int index) const { return widened(load<Element>(address(index))); }

  /// Past the end of the group, its last weight repeats.
  [[nodiscard]] GARFISH_HOST_DEVICE WeightRun<float> run_at(int start) const {
    WeightRun<float> run;
    if (const void* place = address(start); stride == 1 && start + run_inputs <= size && loads_runs(place)) {
      const auto stored = load<StoredRun>(place);
      GARFISH_LANE_LOOP
      for (int index = 0; index < run_inputs; ++index) run[index] = widened(stored.elements[index]);
    } else {
      GARFISH_LANE_LOOP
      for (int index = 0; index < run_inputs; ++index)
        run[index] = (*this)[std::min(start + index, size - 1)];
    }
    return run;
  }

  /// How many weights of the group the run at `start` has.
  [[nodiscard]] constexpr int count_at(int start) const { return std::min(size - start, int{run_inputs}); }

  /// Returns a function from a weight to its level.
  static GARFISH_HOST_DEVICE auto encoder(Grid grid, float max_code) {
    return [=](float weight) { return grid.level(weight, max_code); };
  }

  /// The unsigned codes of a run, and 0 past the end of the group.
  [[nodiscard]] GARFISH_HOST_DEVICE WeightRun<std::uint32_t> codes_at(int start, Grid grid,
                                                                      float max_code) const {
    const WeightRun<float> run = run_at(start);
    WeightRun<std::uint32_t> codes;
    GARFISH_LANE_LOOP
    for (int index = 0; index < run_inputs; ++index) {
      const int code = grid.level(run[index], max_code) + static_cast<int>(grid.zero);
      codes[index] = start + index < size ? code : 0;
    }
    return codes;
  }

 private:
  struct alignas(16) StoredRun {
    WeightRun<Element> elements;
  };

  /// A GPU loads a run as vectors, which must be aligned.
  static GARFISH_HOST_DEVICE bool loads_runs([[maybe_unused]] const void* place) {
#ifdef __CUDA_ARCH__
    return reinterpret_cast<std::uintptr_t>(place) % alignof(StoredRun) == 0;
#else
    return true;
#endif
  }

  [[nodiscard]] GARFISH_HOST_DEVICE const void* address(int index) const {
    return static_cast<const std::byte*>(data) + (first + index * stride) * std::int64_t{sizeof(Element)};
  }

  static GARFISH_HOST_DEVICE float widened(Element element) {
    if constexpr (std::is_same_v<Element, float>) {
      return element;
    } else {
      return element.to_float();
    }
  }
};

/// The least and the greatest weight. One of them is not finite if any weight is not. `Group` is a
/// `DenseGroup`, or has its members.
template <class Group>
GARFISH_HOST_DEVICE Range range_of(const Group& weights) {
  // Floats are ordered as these integers are, with NaNs at the far ends.
  const auto mirrored = [](std::int32_t bits) { return bits ^ (bits >> 31 & 0x7FFFFFFF); };
  std::int32_t low = std::numeric_limits<std::int32_t>::max();
  std::int32_t high = std::numeric_limits<std::int32_t>::min();
  for (int start = 0; start < weights.size; start += run_inputs) {
    const WeightRun<float> run = weights.run_at(start);
    GARFISH_LANE_LOOP
    for (const float weight : run) {
      const std::int32_t key = mirrored(static_cast<std::int32_t>(bits_of(weight)));
      low = std::min(low, key);
      high = std::max(high, key);
    }
  }
  return {float_from_bits(mirrored(low)), float_from_bits(mirrored(high))};
}

}  // namespace garfish::detail
