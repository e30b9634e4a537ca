#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>

#include "core/elements.hpp"
#include "core/host_device.hpp"
#include "quantizer/clipping_search.hpp"
#include "quantizer/dense_group.hpp"
#include "quantizer/grid.hpp"

namespace garfish::detail {

/// Calls `function` with a value of the type that holds an f32, f16 or bf16.
template <class Function>
auto with_float_type(DType dtype, const Function& function) {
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
  /// The value of `*first_fault` while all weights are finite.
  static constexpr std::uint64_t no_fault = std::numeric_limits<std::uint64_t>::max();

  ConstMatrix dense;  ///< [N,K]
  GridRule rule;
  bool searches;
  CodeForm form;
  Matrix codes;
  Matrix scales;  ///< [N,G]
  Matrix zeros;   ///< [N,G], or absent. Zero points if they are bytes, and otherwise offsets.
  /// Gets the least channel * K + input of any weight that is not finite. The outputs then mean nothing.
  std::uint64_t* first_fault;
  /// Each input's weight in the search's error, or null if all count alike.
  const float* importance = nullptr;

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
      const DenseGroup<Element> weights = weights_at<Element>(channel, input, size);
      const Range range = range_of(weights);
      if (!std::isfinite(range.low) || !std::isfinite(range.high)) {
        return first_fault_in<Element>(channel, input, size);
      }
      const Grid grid = searches ? ClippingSearch(rule, range).best_grid(weights) : rule.unclipped(range);
      store_grid(channel, group, grid);
      for (int start = 0; start < size; start += run_inputs) {
        store_codes(channel, input + start, weights.codes_at(start, grid, rule.max_code()));
      }
    }
    return no_fault;
  }

  template <class Element>
  [[nodiscard]] GARFISH_HOST_DEVICE std::uint64_t first_fault_in(std::int64_t channel, std::int64_t input,
                                                                 int size) const {
    const DenseGroup<Element> weights = weights_at<Element>(channel, input, size);
    int index = 0;
    while (index < size && std::isfinite(weights[index])) ++index;
    return index < size ? channel * dense.columns + input + index : no_fault;
  }

 private:
  template <class Element>
  [[nodiscard]] constexpr DenseGroup<Element> weights_at(std::int64_t channel, std::int64_t input,
                                                         int size) const {
    return {dense.data, element_index(dense, channel, input), dense.column_stride, size,
            importance == nullptr ? nullptr : importance + input};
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

  GARFISH_HOST_DEVICE void store_codes(std::int64_t channel, std::int64_t input,
                                       const WeightRun<std::uint32_t>& run) const {
    if (form == CodeForm::pairs) {
      store_in_pairs(channel, input, run);
    } else if (rule.scheme.weight_bits() == 4) {
      store_in_row<4>(channel, input, run);
    } else {
      store_in_row<8>(channel, input, run);
    }
  }

  template <int Bits>
  GARFISH_HOST_DEVICE void store_in_row(std::int64_t channel, std::int64_t input,
                                        const WeightRun<std::uint32_t>& run) const {
    constexpr int word_codes = 32 / Bits;
    for (int first = 0; first < run_inputs; first += word_codes) {
      if (input + first >= dense.columns) continue;
      std::uint32_t word = 0;
      for (int field = 0; field < word_codes; ++field) word |= run[first + field] << field * Bits;
      store(codes.data, (channel * codes.row_stride + input + first) / word_codes, word);
    }
  }

  /// The even channel comes first. This form has no short runs.
  GARFISH_HOST_DEVICE void store_in_pairs(std::int64_t channel, std::int64_t input,
                                          const WeightRun<std::uint32_t>& run) const {
    for (int index = 0; index < run_inputs; ++index) {
      const std::int64_t place = element_index(codes, channel / 2, input + index);
      const std::uint32_t nibble = run[index] ^ 8;
      const std::uint32_t byte =
          channel % 2 == 0 ? nibble : nibble << 4 | load<std::uint8_t>(codes.data, place);
      store(codes.data, place, static_cast<std::uint8_t>(byte));
    }
  }
};

}  // namespace garfish::detail
