#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "core/elements.hpp"
#include "core/host_device.hpp"
#include "weights/clipping_search.hpp"
#include "weights/grid.hpp"

namespace garfish::detail {

/// The weights of one group, in a dense matrix of `Element`s.
template <class Element>
struct DenseGroup {
  const void* data;
  std::int64_t first;
  std::int64_t stride;
  int size;

  GARFISH_HOST_DEVICE float operator[](int index) const {
    if constexpr (std::is_same_v<Element, float>) {
      return load<float>(data, first + index * stride);
    } else {
      return load<Element>(data, first + index * stride).to_float();
    }
  }

  template <class Visit>
  GARFISH_HOST_DEVICE void for_each(const Visit& visit) const {
    for (int index = 0; index < size; ++index) visit((*this)[index]);
  }
};

/// Calls `function` with a value of the type that holds an f32, f16 or bf16.
template <class Function>
GARFISH_HOST_DEVICE void with_float_type(DType dtype, const Function& function) {
  if (dtype == DType::f16) return function(Half{});
  if (dtype == DType::bf16) return function(BFloat16{});
  return function(float{});
}

enum class CodeForm : std::uint8_t {
  rows,   ///< [N,K] unsigned, each row padded with zero bits to whole 32-bit words.
  pairs,  ///< [N/2,K] bytes, each with two channels' signed codes: the wi4a16 operator's form.
};

/// Quantizes a matrix. Its items, one group of one channel or of a pair, can be done in any order.
struct Quantization {
  /// Where no weight is faulty.
  static constexpr std::uint64_t no_fault = std::numeric_limits<std::uint64_t>::max();

  ConstMatrix dense;  ///< [N,K]
  GridRule rule;
  bool searches;
  CodeForm form;
  Matrix codes;
  Matrix scales;  ///< [N,G]
  Matrix zeros;   ///< [N,G], or absent. Zero points if they are bytes, and otherwise offsets.
  /// Lowered to channel * K + input by each weight that is not finite. The outputs then mean nothing.
  std::uint64_t* first_fault;

  [[nodiscard]] constexpr int item_channels() const { return form == CodeForm::pairs ? 2 : 1; }
  [[nodiscard]] constexpr std::int64_t groups() const { return scales.columns; }
  [[nodiscard]] constexpr std::int64_t count() const { return dense.rows / item_channels() * groups(); }
  [[nodiscard]] constexpr int group_size() const {
    return rule.scheme.group_size == Scheme::whole_row ? static_cast<int>(dense.columns)
                                                       : rule.scheme.group_size;
  }

  /// Does one item and returns its first fault. Neighbouring items are neighbours in `dense`.
  template <class Element>
  [[nodiscard]] GARFISH_HOST_DEVICE std::uint64_t quantize_item(std::int64_t index) const {
    const bool along_rows = dense.column_stride <= dense.row_stride;
    const std::int64_t code_rows = dense.rows / item_channels();
    const std::int64_t code_row = along_rows ? index / groups() : index % code_rows;
    const std::int64_t group = along_rows ? index % groups() : index / code_rows;
    const std::int64_t input = group * group_size();
    const auto size = static_cast<int>(std::min<std::int64_t>(group_size(), dense.columns - input));
    for (int member = 0; member < item_channels(); ++member) {
      const std::int64_t channel = code_row * item_channels() + member;
      const DenseGroup<Element> weights{dense.data, element_index(dense, channel, input), dense.column_stride,
                                        size};
      Range range{};
      if (!find_range(weights, range)) return channel * dense.columns + input + first_not_finite(weights);
      const Grid grid = searches ? ClippingSearch(rule, range).best_grid(weights) : rule.unclipped(range);
      store_grid(channel, group, grid);
      if (form == CodeForm::pairs) {
        store_in_pairs(weights, grid, channel, input);
      } else {
        store_in_row(weights, grid, channel, input);
      }
    }
    return no_fault;
  }

  GARFISH_HOST_DEVICE void store_grid(std::int64_t channel, std::int64_t group, const Grid& grid) const {
    store_float(scales, channel, group, grid.scale);
    if (zeros.data == nullptr) return;
    if (zeros.dtype == DType::uint8) {
      store(zeros.data, element_index(zeros, channel, group), static_cast<std::uint8_t>(grid.zero));
    } else {
      store_float(zeros, channel, group, grid.offset);
    }
  }

 private:
  /// False if a weight is not finite.
  template <class Group>
  static GARFISH_HOST_DEVICE bool find_range(const Group& weights, Range& range) {
    // Floats are ordered as these integers are, with NaNs at the far ends, and integers compare faster.
    const auto mirrored = [](std::int32_t bits) { return bits ^ (bits >> 31 & 0x7FFFFFFF); };
    std::int32_t low = std::numeric_limits<std::int32_t>::max();
    std::int32_t high = std::numeric_limits<std::int32_t>::min();
    weights.for_each([&](float weight) {
      const std::int32_t key = mirrored(static_cast<std::int32_t>(bits_of(weight)));
      low = std::min(low, key);
      high = std::max(high, key);
    });
    range = {float_from_bits(mirrored(low)), float_from_bits(mirrored(high))};
    return std::isfinite(range.low) && std::isfinite(range.high);
  }

  template <class Group>
  static GARFISH_HOST_DEVICE int first_not_finite(const Group& weights) {
    int index = 0;
    while (index + 1 < weights.size && std::isfinite(weights[index])) ++index;
    return index;
  }

  template <class Group>
  GARFISH_HOST_DEVICE void store_in_row(const Group& weights, const Grid& grid, std::int64_t channel,
                                        std::int64_t input) const {
    const int bits = rule.scheme.weight_bits();
    const int word_codes = 32 / bits;
    std::int64_t word_index = element_index(codes, channel, input) / word_codes;
    for (int first = 0; first < weights.size; first += word_codes) {
      std::uint32_t word = 0;
      for (int field = 0; field < std::min(word_codes, weights.size - first); ++field) {
        const int code = grid.level(weights[first + field], rule.max_code()) + static_cast<int>(grid.zero);
        word |= static_cast<std::uint32_t>(code) << field * bits;
      }
      store(codes.data, word_index++, word);
    }
  }

  /// The even channel comes first.
  template <class Group>
  GARFISH_HOST_DEVICE void store_in_pairs(const Group& weights, const Grid& grid, std::int64_t channel,
                                          std::int64_t input) const {
    for (int index = 0; index < weights.size; ++index) {
      const std::int64_t place = element_index(codes, channel / 2, input + index);
      const int nibble = grid.level(weights[index], rule.max_code()) & 15;
      const int byte = channel % 2 == 0 ? nibble : nibble << 4 | load<std::uint8_t>(codes.data, place);
      store(codes.data, place, static_cast<std::uint8_t>(byte));
    }
  }
};

}  // namespace garfish::detail
