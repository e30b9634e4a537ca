#pragma once

#include <cstdint>

#include "core/elements.hpp"
#include "core/host_device.hpp"
#include "core/random.hpp"
#include "weights/view.hpp"

// The jobs that write a dense matrix, one element each.

namespace garfish::detail {

struct Convert {
  ConstMatrix from;
  Matrix to;

  [[nodiscard]] constexpr std::int64_t count() const { return to.rows * to.columns; }

  GARFISH_HOST_DEVICE void operator()(std::int64_t index) const {
    const std::int64_t row = index / to.columns;
    const std::int64_t column = index % to.columns;
    store_float(to, row, column, load_float(from, row, column));
  }
};

struct Dequantize {
  WeightsView weights;
  Matrix to;

  [[nodiscard]] constexpr std::int64_t count() const { return to.rows * weights.positions(); }

  GARFISH_HOST_DEVICE void operator()(std::int64_t index) const {
    const std::int64_t channel = index / weights.positions();
    const std::int64_t position = index % weights.positions();
    const std::int64_t input = weights.input_at(position);
    if (input < 0) return;
    const std::int64_t group = weights.group_of(position);
    const double level = weights.level(channel, input, weights.zero_point(channel, group));
    const double weight = level * weights.scale(channel, group) + weights.offset(channel, group);
    store_float(to, channel, input, narrow_for(to.dtype, weight * weights.channel_scale_of(channel)));
  }
};

struct FillRandom {
  Matrix to;
  float deviation;
  std::uint64_t seed;

  [[nodiscard]] constexpr std::int64_t count() const { return to.rows * to.columns; }

  GARFISH_HOST_DEVICE void operator()(std::int64_t index) const {
    store_float(to, index / to.columns, index % to.columns, deviation * random_normal(seed, index));
  }
};

}  // namespace garfish::detail
