#pragma once

#include <cstddef>

#include "core/elements.hpp"
#include "cpu/kernel.hpp"
#include "cpu/vectors.hpp"

namespace garfish::detail::cpu {

/// What `TileReader` is for packed codes, for a tile of a row-major matrix.
template <class Isa, DType Type>
class RowMajorReader {
 public:
  static constexpr int input_at(int position) { return position; }

  [[gnu::always_inline]] explicit RowMajorReader(const TileProduct& product)
      : tile_(product.tile),
        upcoming_(product.upcoming_tile),
        scales_(product.scales),
        pair_stride_(product.layout->pair_stride),
        parity_stride_(product.layout->parity_stride) {}

  template <class Use>
  [[gnu::always_inline]] void read_pair(int pair, Use& use) const {
#pragma GCC unroll 1
    for (int line = 0; line < tile_inputs; line += line_inputs) {
#pragma GCC unroll 2
      for (int parity = 0; parity < 2; ++parity) {
        const float scale = scales_ != nullptr ? scales_[2 * pair + parity] : 1;
        const std::ptrdiff_t start = pair * pair_stride_ + parity * parity_stride_ + line * width;
        // Rows are often a power of two apart, and would push each other out of the first-level cache.
        __builtin_prefetch(upcoming_ + start, 0, 2);
#pragma GCC unroll 8
        for (int input = 0; input < line_inputs; input += Isa::lanes) {
          use(parity, input / Isa::lanes % 2, line + input, weights_at(tile_ + start + input * width, scale));
        }
      }
    }
  }

 private:
  using Floats = typename Isa::Floats;

  static constexpr std::ptrdiff_t width = bit_width(Type) / 8;
  static constexpr int line_inputs = 64 / width;  ///< In a cache line.

  [[gnu::always_inline]] static Floats weights_at(const std::byte* from, float scale) {
    if (Type == DType::e4m3) return Isa::scaled_e4m3(from, scale);
    return Type == DType::f32 ? load_vector<Floats>(from) : Isa::widen(from, Type);
  }

  const std::byte* tile_;
  const std::byte* upcoming_;
  const float* scales_;
  std::ptrdiff_t pair_stride_;
  std::ptrdiff_t parity_stride_;
};

}  // namespace garfish::detail::cpu
