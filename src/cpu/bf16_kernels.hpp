#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "cpu/amx.hpp"
#include "cpu/kernel.hpp"
#include "cpu/level_tile.hpp"
#include "cpu/processor.hpp"
#include "cpu/vectors.hpp"

// The two main loops in bf16, for many tokens. They multiply activations by a tile's levels, add in f32, and
// scale each group's sums. Their instructions take subnormal activations and sums as zero. Levels are below
// 16, so each input adds an error of less than 2^-121 times its scale, where the error bound allows 2^-116.

namespace garfish::detail::cpu {

/// Whether the layer can use these loops. Its activations must be bf16 when they are multiplied, and its
/// weights must fit a `LevelTile`.
inline bool may_multiply_in_bf16(const PackedLayout& layout) {
  const Scheme& scheme = layout.spec.scheme;
  return layout.spec.activation_dtype == DType::bf16 && scheme.input_rounding == InputRounding::none &&
         scheme.weight_type == WeightType::int4 && scheme.zero_kind != ZeroKind::offset &&
         layout.record_inputs() >= 2 * step_inputs;
}

/// Where a panel's operands are. It has a lane for each token, and a word for each pair of a token's inputs.
template <class Isa>
struct Bf16Panel {
  const TileProduct& product;
  std::ptrdiff_t index;

  /// As [pair][token].
  [[nodiscard]] const std::int32_t* activations(int quarter) const {
    using Tile = LevelTile<Isa>;
    return static_cast<const std::int32_t*>(product.activations) +
           (index * Tile::quarters + quarter) * Tile::quarter_pairs * Isa::lanes;
  }
  [[nodiscard]] float* sums() const { return product.sums + index * tile_channels * Isa::lanes; }
};

/// With AVX-512's dot product, which takes a pair of inputs at a time.
template <class Isa>
class PairKernel {
 public:
  static Kernel describe(const PackedLayout& layout) {
    constexpr int products = tile_channels * tile_inputs / 2;
    return {.instruction_set = Isa::name,
            .loop = "bf16 block",
            .panel_tokens = Isa::lanes,
            .operands = DType::bf16,
            .adjacent_inputs = 2,
            .strands = 1,
            .most_panels = most_slab_tokens / Isa::lanes,
            .tile_cycles = 128,
            .panel_cycles = (has_fast_bf16_dot() ? products / 2 : products * 2) + layout.tile_records * 48,
            .input_at = Tile::input_at,
            .accumulate = accumulate};
  }

 private:
  using Tile = LevelTile<Isa>;

  static void accumulate(const TileProduct& product) {
    const Tile tile(product);
    for (int panel = 0; panel < product.panels; ++panel) {
      for (int group = 0; group < tile.groups(); ++group) multiply(tile, group, {product, panel});
    }
  }

  [[gnu::noinline]] static void multiply(const Tile& tile, int group, Bf16Panel<Isa> panel) {
    std::array<typename Isa::Floats, tile_channels> sums{};
    for (int quarter = 0; quarter < Tile::quarters; ++quarter) {
      if (tile.group_of(quarter) != group) continue;
#pragma GCC unroll 1
      for (std::ptrdiff_t pair = 0; pair < Tile::quarter_pairs; ++pair) {
        const auto tokens = load_vector<typename Isa::Words>(panel.activations(quarter) + pair * Isa::lanes);
        const std::int32_t* levels = tile.levels(quarter) + pair;
#pragma GCC unroll 16
        for (std::ptrdiff_t channel = 0; channel < tile_channels; ++channel)
          sums[channel] =
              Isa::add_pair_products(tokens, levels[channel * Tile::quarter_pairs], sums[channel]);
      }
    }
    tile.add_scaled(group, sums, panel.sums());
  }
};

/// With AMX, which multiplies a quarter of a tile by a panel at once. The quarters stay in registers 0 to 3
/// while the panels go by. AMX's registers are not renamed, so activations take turns in 4 and 5, and sums in
/// 6 and 7.
template <class Isa>
class AmxKernel {
 public:
  static Kernel describe(const PackedLayout& layout) {
    return {.instruction_set = "AMX",
            .loop = "matrix",
            .panel_tokens = Isa::lanes,
            .operands = DType::bf16,
            .adjacent_inputs = 2,
            .strands = 1,
            .most_panels = most_slab_tokens / Isa::lanes,
            .tile_cycles = 270,
            .panel_cycles = 230 + layout.tile_records * 30,
            .input_at = Tile::input_at,
            .accumulate = accumulate,
            .enter = amx::configure,
            .leave = amx::restore};
  }

 private:
  using Tile = LevelTile<Isa>;
  using Sums = std::array<typename Isa::Floats, tile_channels>;
  static_assert(sizeof(Sums) == std::size_t{amx::rows} * amx::row_bytes);

  static void accumulate(const TileProduct& product) {
    const Tile tile(product);
    amx::load<0>(tile.levels(0));
    amx::load<1>(tile.levels(1));
    amx::load<2>(tile.levels(2));
    amx::load<3>(tile.levels(3));
    for (int group = 0; group < tile.groups(); ++group) {
      // Each panel is scaled while the next is multiplied.
      std::array<Sums, 2> sums;
      for (int panel = 0; panel <= product.panels; ++panel) {
        if (panel < product.panels) {
          if (panel % 2 == 0) multiply<6>(tile, group, {product, panel}, sums[0]);
          if (panel % 2 == 1) multiply<7>(tile, group, {product, panel}, sums[1]);
        }
        if (panel > 0)
          tile.add_scaled(group, sums[(panel - 1) % 2], Bf16Panel<Isa>{product, panel - 1}.sums());
      }
    }
  }

  template <int Register>
  [[gnu::always_inline]] static void multiply(const Tile& tile, int group, Bf16Panel<Isa> panel, Sums& sums) {
    amx::zero<Register>();
    if (tile.group_of(0) == group) add_quarter<Register, 0>(panel);
    if (tile.group_of(1) == group) add_quarter<Register, 1>(panel);
    if (tile.group_of(2) == group) add_quarter<Register, 2>(panel);
    if (tile.group_of(3) == group) add_quarter<Register, 3>(panel);
    amx::store<Register>(sums.data());
  }

  template <int Register, int Quarter>
  [[gnu::always_inline]] static void add_quarter(Bf16Panel<Isa> panel) {
    constexpr int activations = 4 + Quarter % 2;
    amx::load<activations>(panel.activations(Quarter));
    amx::add_product<Register, Quarter, activations>();
  }
};

}  // namespace garfish::detail::cpu
