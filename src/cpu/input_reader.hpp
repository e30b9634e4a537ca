#pragma once

#include <array>
#include <cstdint>

#include "backend/executor.hpp"
#include "weights/layout.hpp"

namespace garfish::detail::cpu {

/// Gives a product's activations ready to multiply: in the layer's input order, pre-scaled, rounded and
/// padded.
class InputReader {
 public:
  using Tile = std::array<float, tile_inputs>;

  InputReader(const PackedLayout& layout, const Product& product)
      : layout_(layout), packed_(product.packed), x_(product.x) {}

  /// Whether `tile` needs the largest magnitude of the whole row.
  [[nodiscard]] bool scales_by_row() const;
  [[nodiscard]] float largest_in_row(std::int64_t token) const;

  /// The input scale is left out, being part of each channel's factor.
  [[nodiscard]] Tile tile(std::int64_t token, std::int64_t input_tile, float largest_in_row) const;

 private:
  [[nodiscard]] Tile unrounded(std::int64_t token, std::int64_t input_tile) const;
  template <class Activation>
  [[nodiscard]] Tile gathered(std::int64_t token, std::int64_t input_tile) const;
  [[nodiscard]] Tile given_rounded(std::int64_t token, std::int64_t input_tile) const;

  const PackedLayout& layout_;
  const std::byte* packed_;
  const ProductInput& x_;
};

}  // namespace garfish::detail::cpu
