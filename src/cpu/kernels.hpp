#pragma once

#include <array>
#include <type_traits>
#include <vector>

#include "cpu/decoders.hpp"
#include "cpu/kernel.hpp"
#include "cpu/row_major_reader.hpp"
#include "cpu/tile_reader.hpp"

// The two main loops in f32. Like the tile reader, they are compiled once for each instruction set.

namespace garfish::detail::cpu {

/// For few tokens. Vectors run along the inputs, and weights go from their codes to the sums in registers.
template <class Isa, class Reader, int Tokens>
class DotKernel {
 public:
  static constexpr Kernel describe() {
    constexpr int vectors = tile_channels * tile_inputs / Isa::lanes;
    return {.instruction_set = Isa::name,
            .loop = "dot",
            .panel_tokens = Tokens,
            .adjacent_inputs = Isa::lanes,
            .strands = Isa::lanes,
            .most_panels = 1,
            .tile_cycles = vectors * 9 / 8,
            .panel_cycles = vectors * Tokens * 3 / 4,
            .input_at = Reader::input_at,
            .accumulate = accumulate};
  }

  [[gnu::always_inline]] void operator()(int parity, int turn, int position, typename Isa::Floats weights) {
#pragma GCC unroll 4
    for (int token = 0; token < Tokens; ++token) {
      Floats& sum = sums_[turn % chains][parity * Tokens + token];
      const float* activations = activations_ + (position * Tokens + token * Isa::lanes);
      sum = Isa::multiply_add(weights, load_vector<Floats>(activations), sum);
    }
  }

 private:
  using Floats = typename Isa::Floats;

  static constexpr int outputs = 2 * Tokens;
  /// With one token, two independent sums hide the latency of the FMA.
  static constexpr int chains = Tokens == 1 ? 2 : 1;

  explicit DotKernel(const float* activations) : activations_(activations) {}

  static void accumulate(const TileProduct& product) {
    const Reader reader(product);
    for (int pair = 0; pair < tile_channels / 2; ++pair) {
      float* totals = product.sums + pair * outputs * Isa::lanes;
      DotKernel kernel(static_cast<const float*>(product.activations));
#pragma GCC unroll 8
      for (int output = 0; output < outputs; ++output) {
        kernel.sums_[0][output] = load_vector<Floats>(totals + output * Isa::lanes);
      }
      reader.read_pair(pair, kernel);
#pragma GCC unroll 8
      for (int output = 0; output < outputs; ++output) {
        if constexpr (chains == 2) kernel.sums_[0][output] += kernel.sums_[1][output];
        store_vector(totals + output * Isa::lanes, kernel.sums_[0][output]);
      }
    }
  }

  const float* activations_;
  std::array<std::array<Floats, outputs>, chains> sums_{};
};

/// A tile's weights in f32, as [channel][position].
template <class Isa>
class DenseTile {
 public:
  template <class Reader>
  [[gnu::noinline]] void read(const TileProduct& product) {
    const Reader reader(product);
    for (int pair = 0; pair < tile_channels / 2; ++pair) {
      PairWriter writer{weights_.data() + pair * 2 * tile_inputs};
      reader.read_pair(pair, writer);
    }
  }

  /// Adds the product with one panel, whose tokens fill `Vectors` vectors.
  template <int Vectors>
  [[gnu::noinline]] void multiply(const float* activations, float* totals) const {
    constexpr int channels = Isa::registers / (Vectors == 1 ? 2 : 4);  // As many as have room for their sums.
    for (int first = 0; first < tile_channels; first += channels) {
      std::array<Floats, std::size_t{channels} * Vectors> sums{};
      const float* weights = weights_.data() + first * tile_inputs;
#pragma GCC unroll 2
      for (std::ptrdiff_t position = 0; position < tile_inputs; ++position) {
#pragma GCC unroll 24
        for (int sum = 0; sum < channels * Vectors; ++sum) {
          const auto tokens =
              load_vector<Floats>(activations + (position * Vectors + sum % Vectors) * Isa::lanes);
          const Floats weight = Isa::splat(weights[position + sum / Vectors * tile_inputs]);
          sums[sum] = Isa::multiply_add(tokens, weight, sums[sum]);
        }
      }
#pragma GCC unroll 24
      for (int sum = 0; sum < channels * Vectors; ++sum, totals += Isa::lanes) {
        store_vector(totals, load_vector<Floats>(totals) + sums[sum]);
      }
    }
  }

 private:
  using Floats = typename Isa::Floats;

  struct PairWriter {
    float* pair;

    [[gnu::always_inline]] void operator()(int parity, int /*turn*/, int position, Floats weights) const {
      store_vector(pair + (parity * tile_inputs + position), weights);
    }
  };

  alignas(Floats) std::array<float, std::size_t{tile_channels} * tile_inputs> weights_;
};

/// For many tokens. A tile is converted once for all panels, and vectors run along the tokens.
template <class Isa, class Reader, int Vectors>
class BlockKernel {
 public:
  static constexpr Kernel describe() {
    constexpr int weights = tile_channels * tile_inputs;
    return {.instruction_set = Isa::name,
            .loop = "block",
            .panel_tokens = panel_tokens,
            .adjacent_inputs = 1,
            .strands = 1,
            .most_panels = most_slab_tokens / panel_tokens,
            .tile_cycles = weights / Isa::lanes,
            .panel_cycles = weights * Vectors / 2 + weights / 16,
            .input_at = Reader::input_at,
            .accumulate = accumulate};
  }

 private:
  static constexpr int panel_tokens = Vectors * Isa::lanes;

  static void accumulate(const TileProduct& product) {
    DenseTile<Isa> tile;
    tile.template read<Reader>(product);
    const auto* activations = static_cast<const float*>(product.activations);
    for (std::ptrdiff_t panel = 0; panel < product.panels; ++panel) {
      tile.template multiply<Vectors>(activations + panel * panel_tokens * tile_inputs,
                                      product.sums + panel * panel_tokens * tile_channels);
    }
  }
};

template <class Isa, class Reader>
std::vector<Kernel> kernels_with() {
  return {DotKernel<Isa, Reader, 1>::describe(),   DotKernel<Isa, Reader, 2>::describe(),
          DotKernel<Isa, Reader, 4>::describe(),   BlockKernel<Isa, Reader, 1>::describe(),
          BlockKernel<Isa, Reader, 2>::describe(), BlockKernel<Isa, Reader, 3>::describe()};
}

template <class Isa, class Format, bool HasOffsets>
std::vector<Kernel> integer_kernels(const PackedLayout& layout) {
  using Fine = IntegerDecoder<Isa, Format, /*FineGroups=*/true, HasOffsets>;
  using Coarse = std::conditional_t<Isa::lanes == 1 << Format::bits, LookupDecoder<Isa, HasOffsets>,
                                    IntegerDecoder<Isa, Format, /*FineGroups=*/false, HasOffsets>>;
  return layout.record_inputs() < Format::chunk_steps * step_inputs
             ? kernels_with<Isa, TileReader<Isa, Fine>>()
             : kernels_with<Isa, TileReader<Isa, Coarse>>();
}

template <class Isa, class Format>
std::vector<Kernel> integer_kernels(const PackedLayout& layout) {
  return layout.spec.scheme.zero_kind == ZeroKind::offset ? integer_kernels<Isa, Format, true>(layout)
                                                          : integer_kernels<Isa, Format, false>(layout);
}

template <class Isa>
std::vector<Kernel> kernels_for(const PackedLayout& layout) {
  switch (layout.spec.scheme.dtype()) {
    case DType::uint4: return integer_kernels<Isa, Int4>(layout);
    case DType::uint8: return integer_kernels<Isa, Int8>(layout);
    case DType::e2m1: return kernels_with<Isa, TileReader<Isa, Fp4Decoder<Isa>>>();
    case DType::e4m3: return kernels_with<Isa, RowMajorReader<Isa, DType::e4m3>>();
    case DType::f16: return kernels_with<Isa, RowMajorReader<Isa, DType::f16>>();
    case DType::bf16: return kernels_with<Isa, RowMajorReader<Isa, DType::bf16>>();
    default: return kernels_with<Isa, RowMajorReader<Isa, DType::f32>>();
  }
}

}  // namespace garfish::detail::cpu
