#include "cpu/executor.hpp"

#include <algorithm>
#include <array>
#include <numeric>

#include "core/elements.hpp"
#include "core/errors.hpp"
#include "core/parallel.hpp"
#include "core/sizes.hpp"
#include "cpu/input_reader.hpp"

namespace garfish::detail::cpu {
namespace {

/// Less work than this is not worth handing to another thread.
constexpr std::int64_t least_shared_cycles = 8192;

/// The tokens that one pass over the weights serves.
struct Slab {
  std::int64_t first_token;
  int tokens;
  int panels;
};

/// Takes the tokens a slab at a time. It lays their activations out in its scratch, as panels, and
/// then shares the channels among the threads. One thread makes the whole of an output, so no sum depends on
/// how many there are.
class TiledExecutor final : public ProductExecutor {
 public:
  TiledExecutor(const PackedLayout& layout, const Kernel& kernel) : layout_(layout), kernel_(kernel) {
    for (int position = 0; position < tile_inputs; ++position) {
      const int within = position % kernel.adjacent_inputs;
      places_[kernel.input_at(position)] = (position - within) * kernel.panel_tokens + within;
    }
  }

  [[nodiscard]] std::string name() const override {
    return concat(kernel_.instruction_set, " ", kernel_.loop, " ", kernel_.panel_tokens);
  }

  [[nodiscard]] double estimated_us(std::int64_t tokens) const override {
    constexpr double cycles_per_us = 3000;
    const std::int64_t cycles = ceil_div(tokens, slab_tokens()) * kernel_.tile_cycles +
                                ceil_div(tokens, kernel_.panel_tokens) * kernel_.panel_cycles;
    return static_cast<double>(cycles) * static_cast<double>(layout_.tile_count()) /
           (cycles_per_us * threads_);
  }

  [[nodiscard]] ProductTraits traits() const override {
    return {.input = {Encoding::as_given}, .slab_tokens = slab_tokens()};
  }

  [[nodiscard]] std::size_t scratch_size(std::int64_t tokens) const override {
    const std::int64_t padded_tokens = round_up(std::min(tokens, slab_tokens()), kernel_.panel_tokens);
    return static_cast<std::size_t>(padded_tokens * layout_.padded_inputs() * byte_width(kernel_.operands));
  }

  [[nodiscard]] std::string summation_order() const override {
    return kernel_.strands == 1 ? std::string(kernel_.loop) : name();
  }

  void run(const Product& product) const override {
    const std::int64_t all_tokens = product.y.rows;
    for (std::int64_t first = 0; first < all_tokens; first += slab_tokens()) {
      const auto tokens = static_cast<int>(std::min(slab_tokens(), all_tokens - first));
      const Slab slab{first, tokens, ceil_div(tokens, kernel_.panel_tokens)};
      fill_panels(product, slab);
      const std::int64_t column_cycles =
          std::int64_t{layout_.input_tiles} * (kernel_.tile_cycles + slab.panels * kernel_.panel_cycles);
      parallel_for(layout_.channel_tiles, ceil_div(least_shared_cycles, column_cycles),
                   [&](std::int64_t begin, std::int64_t end) { compute(product, slab, begin, end); });
    }
  }

 private:
  /// A thread's sums, on its stack. They stay in L1 while the thread goes through the inputs.
  using Sums = std::array<float, 6144>;

  [[nodiscard]] std::int64_t slab_tokens() const {
    return std::int64_t{kernel_.most_panels} * kernel_.panel_tokens;
  }

  [[nodiscard]] int sums_per_tile(const Slab& slab) const {
    return slab.panels * tile_channels * kernel_.panel_tokens * kernel_.strands;
  }

  [[nodiscard]] std::byte* panel_at(const Product& product, const Slab& slab, std::int64_t input_tile,
                                    int panel) const {
    return product.scratch + (input_tile * slab.panels + panel) * kernel_.panel_tokens * tile_inputs *
                                 byte_width(kernel_.operands);
  }

  [[nodiscard]] const float* scales_of(const Product& product, std::int64_t channel_tile,
                                       std::int64_t input_tile) const {
    const float* scales = layout_.tile_scales(product.packed);
    return scales != nullptr ? scales + (input_tile * layout_.channel_tiles + channel_tile) * tile_channels
                             : nullptr;
  }

  void place(const InputReader::Tile& values, std::byte* panel, int token) const {
    const int first = token * kernel_.adjacent_inputs;
    if (kernel_.operands == DType::f32) {
      for (int input = 0; input < tile_inputs; ++input) store(panel, first + places_[input], values[input]);
      return;
    }
    // Only activations that are bf16 already get such a kernel, so no bit is dropped.
    for (int input = 0; input < tile_inputs; ++input)
      store(panel, first + places_[input], static_cast<std::uint16_t>(bits_of(values[input]) >> 16));
  }

  void fill_panels(const Product& product, const Slab& slab) const {
    const InputReader inputs(layout_, product);
    std::array<float, most_slab_tokens> largest{};
    if (inputs.scales_by_row()) {
      parallel_for(slab.tokens, ceil_div(least_shared_cycles, layout_.padded_inputs()),
                   [&](std::int64_t begin, std::int64_t end) {
                     for (std::int64_t token = begin; token < end; ++token)
                       largest[token] = inputs.largest_in_row(slab.first_token + token);
                   });
    }
    const auto fill_tiles = [&](std::int64_t begin, std::int64_t end) {
      for (std::int64_t tile = begin; tile < end; ++tile) {
        for (int token = 0; token < slab.panels * kernel_.panel_tokens; ++token) {
          const InputReader::Tile values = token < slab.tokens
                                               ? inputs.tile(slab.first_token + token, tile, largest[token])
                                               : InputReader::Tile{};
          place(values, panel_at(product, slab, tile, token / kernel_.panel_tokens),
                token % kernel_.panel_tokens);
        }
      }
    };
    parallel_for(layout_.input_tiles, ceil_div(least_shared_cycles, slab.tokens * tile_inputs), fill_tiles);
  }

  /// Makes the outputs of these channel tiles, in runs whose sums fit together.
  void compute(const Product& product, const Slab& slab, std::int64_t begin, std::int64_t end) const {
    alignas(64) Sums sums;
    const std::int64_t tile_sums = sums_per_tile(slab);
    // Row-major tiles follow each other along the inputs, so memory is read in order only by runs of one.
    const std::int64_t longest_run = is_tiled(layout_.spec.scheme) ? std::ssize(sums) / tile_sums : 1;
    const std::int64_t runs = ceil_div(end - begin, longest_run);
    const std::int64_t run_length = ceil_div(end - begin, runs);
    const ThreadState before = kernel_.enter();
    for (std::int64_t first = begin; first < end; first += run_length) {
      const std::int64_t tiles = std::min(run_length, end - first);
      std::fill_n(sums.begin(), tiles * tile_sums, 0.0F);
      accumulate(product, slab, first, tiles, sums.data());
      for (std::int64_t tile = 0; tile < tiles; ++tile) {
        finish(product, slab, first + tile, sums.data() + tile * tile_sums);
      }
    }
    kernel_.leave(before);
  }

  void accumulate(const Product& product, const Slab& slab, std::int64_t first, std::int64_t tiles,
                  float* sums) const {
    constexpr int prefetch_tiles = 4;
    // The hardware would prefetch along a run, but cannot foresee the jump to the next depth.
    std::int64_t upcoming_tile = prefetch_tiles % tiles;
    std::int64_t upcoming_depth = prefetch_tiles / tiles;
    for (std::int64_t depth = 0; depth < layout_.input_tiles; ++depth) {
      for (std::int64_t tile = 0; tile < tiles; ++tile) {
        const std::int64_t upcoming = layout_.tile_offset(
            first + upcoming_tile, std::min<std::int64_t>(upcoming_depth, layout_.input_tiles - 1));
        kernel_.accumulate({.layout = &layout_,
                            .tile = product.packed + layout_.tile_offset(first + tile, depth),
                            .upcoming_tile = product.packed + upcoming,
                            .scales = scales_of(product, first + tile, depth),
                            .panels = slab.panels,
                            .activations = panel_at(product, slab, depth, 0),
                            .sums = sums + tile * sums_per_tile(slab)});
        if (++upcoming_tile == tiles) {
          upcoming_tile = 0;
          ++upcoming_depth;
        }
      }
    }
  }

  void finish(const Product& product, const Slab& slab, std::int64_t channel_tile, const float* sums) const {
    const auto first_channel = static_cast<int>(channel_tile * tile_channels);
    const ChannelEpilogue* epilogues = layout_.epilogues(product.packed) + first_channel;
    const std::ptrdiff_t panel_tokens = kernel_.panel_tokens;
    const std::ptrdiff_t strands = kernel_.strands;
    const float alpha = product.device_alpha != nullptr ? *product.device_alpha : product.alpha;
    // Local copies cannot alias y, so their fields stay in registers.
    const Finish finish = product.finish;
    const Matrix y = product.y;
    for (int token = 0; token < slab.tokens; ++token) {
      const float* parts =
          sums + (token / panel_tokens * tile_channels * panel_tokens + token % panel_tokens) * strands;
      std::array<float, tile_channels> outputs;
      for (int channel = 0; channel < tile_channels; ++channel, parts += panel_tokens * strands)
        outputs[channel] = epilogues[channel](std::accumulate(parts + 1, parts + strands, parts[0]), alpha);
      for (int channel = 0; channel < tile_channels; channel += 2)
        finish.store_pair(y, slab.first_token + token, (first_channel + channel) / 2, outputs[channel],
                          outputs[channel + 1]);
    }
  }

  PackedLayout layout_;
  Kernel kernel_;
  int threads_ = std::min(cpu_threads(), layout_.channel_tiles);
  /// Where each input of a tile lies in a panel, for the panel's first token.
  std::array<int, tile_inputs> places_{};
};

}  // namespace

std::unique_ptr<const ProductExecutor> make_executor(const PackedLayout& layout, const Kernel& kernel) {
  return std::make_unique<TiledExecutor>(layout, kernel);
}

}  // namespace garfish::detail::cpu
