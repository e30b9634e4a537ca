#pragma once

#include <algorithm>
#include <cstdint>

#include "core/elements.hpp"
#include "core/float8.hpp"
#include "core/host_device.hpp"
#include "core/sizes.hpp"
#include "garfish/scheme.hpp"
#include "quantizer/grid.hpp"

// The jobs that quantize to FP8 and FP4, as docs/quantizer.md states it. Every product that feeds an
// addition is exact, so devices agree bit for bit whether or not they fuse the two.

namespace garfish::detail {

/// Finds the largest magnitude in each `span` columns of a row. It is not finite if any element is not.
struct LargestMagnitudes {
  ConstMatrix from;
  Matrix to;
  std::int64_t span;

  [[nodiscard]] constexpr std::int64_t count() const { return to.rows * to.columns; }

  GARFISH_HOST_DEVICE void operator()(std::int64_t index) const {
    const std::int64_t row = index / to.columns;
    const std::int64_t first = index % to.columns * span;
    const std::int64_t end = std::min(first + span, from.columns);
    // Magnitudes are ordered as their bits are, with NaN last.
    std::uint32_t largest = 0;
    for (std::int64_t column = first; column < end; ++column)
      largest = std::max(largest, bits_of(load_float(from, row, column)) & 0x7FFFFFFFU);
    store(to.data, index, largest);
  }
};

/// Writes scales and codes. An item is a group of FP4, or a word of FP8.
struct QuantizeToFloats {
  Scheme scheme;
  bool searches;
  ConstMatrix dense;
  ConstMatrix magnitudes;  ///< The largest magnitude among the weights of each scale.
  float global_scale;      ///< A power of two.
  Matrix codes;            ///< Rows are padded to whole words.
  Matrix scales;
  const float* importance;  ///< Each input's weight in the search's error, or null if all count alike.

  [[nodiscard]] constexpr int item_inputs() const {
    return scheme.weight_type == WeightType::fp8 ? 4 : scheme.group_size;
  }
  [[nodiscard]] constexpr std::int64_t row_items() const { return ceil_div(dense.columns, item_inputs()); }
  [[nodiscard]] constexpr std::int64_t count() const { return dense.rows * row_items(); }

  GARFISH_HOST_DEVICE void operator()(std::int64_t index) const {
    const auto channel = static_cast<int>(index / row_items());
    const int first = static_cast<int>(index % row_items()) * item_inputs();
    const Item item{channel, first, std::min(first + item_inputs(), static_cast<int>(dense.columns))};
    switch (scheme.weight_type) {
      case WeightType::fp8: quantize_fp8(item); break;
      case WeightType::nvfp4: quantize_nvfp4(item); break;
      default: quantize_mxfp4(item);
    }
  }

 private:
  struct Item {
    int channel;
    int first;
    int end;
  };

  GARFISH_HOST_DEVICE void quantize_fp8(Item item) const {
    const int group = scheme.group_size == Scheme::whole_row ? 0 : item.first / scheme.group_size;
    const int row = scheme.group_outputs == Scheme::all_outputs ? 0 : item.channel / scheme.group_outputs;
    const float scale = round_up_to(scales.dtype, load_float(magnitudes, row, group) / E4m3::largest);
    if (item.channel == row * scheme.group_outputs && item.first == group * scheme.group_size)
      store_float(scales, row, group, scale);
    store_codes<E4m3, 8>(item, scale);
  }

  /// The search goes up to the scale that puts the largest magnitude on 4, where codes are closer together.
  GARFISH_HOST_DEVICE void quantize_nvfp4(Item item) const {
    const int usual = E4m3::from(magnitude_of(item) / global_scale / E2m1::largest).bits;
    quantize_fp4<E4m3>(item, usual, usual - 2, std::min<int>(usual + 6, E4m3::from(E4m3::largest).bits));
  }

  /// The largest magnitude comes to lie in [3.5, 7), unless 4 times its scale would overflow.
  GARFISH_HOST_DEVICE void quantize_mxfp4(Item item) const {
    constexpr int greatest = 252;
    const auto exponent = static_cast<int>((bits_of(magnitude_of(item)) + (1U << 21)) >> 23);
    const int usual = std::clamp(exponent - 2, 0, int{greatest});
    quantize_fp4<E8m0>(item, usual, usual - 1, std::min(usual + 1, int{greatest}));
  }

  /// Takes scales as their bytes: `usual`, and the least and the greatest that the search tries.
  template <class Scale>
  GARFISH_HOST_DEVICE void quantize_fp4(Item item, int usual, int least, int greatest) const {
    const auto scale_of = [this](int byte) {
      return Scale{static_cast<std::uint8_t>(byte)}.to_float() * global_scale;
    };
    int best = usual;
    if (searches) {
      double least_error = squared_error(item, scale_of(usual));
      for (int byte = std::max(least, 0); byte <= greatest; ++byte) {
        const double error = byte == usual ? least_error : squared_error(item, scale_of(byte));
        if (error < least_error) best = byte;
        least_error = std::min(least_error, error);
      }
    }
    store(scales.data, element_index(scales, item.channel, item.first / scheme.group_size),
          static_cast<std::uint8_t>(best));
    store_codes<E2m1, 4>(item, scale_of(best));
  }

  [[nodiscard]] GARFISH_HOST_DEVICE float magnitude_of(Item item) const {
    return load_float(magnitudes, item.channel, item.first / scheme.group_size);
  }

  [[nodiscard]] GARFISH_HOST_DEVICE double squared_error(Item item, float scale) const {
    double sum = 0;
    for (int input = item.first; input < item.end; ++input) {
      const float weight = load_float(dense, item.channel, input);
      const double value = E2m1::from(weight / divisor_for(scale)).to_float() * double{scale};
      const double error = static_cast<float>(value - weight);
      const double weighted = static_cast<float>(error * (importance == nullptr ? 1 : importance[input]));
      sum += weighted * error;
    }
    return sum;
  }

  template <class Code, int Bits>
  GARFISH_HOST_DEVICE void store_codes(Item item, float scale) const {
    constexpr int word_codes = 32 / Bits;
    for (int first = item.first; first < item.end; first += word_codes) {
      std::uint32_t word = 0;
      for (int field = 0; field < word_codes && first + field < item.end; ++field) {
        const Code code = Code::from(load_float(dense, item.channel, first + field) / divisor_for(scale));
        word |= std::uint32_t{code.bits} << field * Bits;
      }
      store(codes.data, element_index(codes, item.channel, first) / word_codes, word);
    }
  }
};

}  // namespace garfish::detail
