#pragma once

#include <array>
#include <cstdint>

#include "core/sizes.hpp"
#include "cuda/quantize/run.cuh"

// `absmax`, and `minmax` with zero points, at the speed of memory, for 16-bit weights in whole runs that can
// be read in aligned vectors. Weights past an edge count as zeros, so that their lanes can take part in a
// group's shuffles.

namespace garfish::detail::gpu {

inline constexpr int region_threads = 256;

__device__ __forceinline__ bool is_inside(const ConstMatrix& dense, int channel, int input) {
  return channel < static_cast<int>(dense.rows) && input < static_cast<int>(dense.columns);
}

/// A block's part of a matrix whose inputs are contiguous: a channel for each warp.
struct RowRegion {
  static constexpr int lane_runs = 2;
  static constexpr int channels = region_threads / warp_lanes;
  static constexpr int inputs = lane_runs * warp_lanes * run_inputs;
};

template <class Element, class Format>
__device__ __forceinline__ void absmax_of_run(const Quantization& job, int channel, int input,
                                              const PackedRun& run) {
  const WeightPair largest = largest_magnitudes(run, job.rule.scheme.group_size);
  if (!is_inside(job.dense, channel, input)) return;
  const float magnitude = weight_in<Element>(max(largest & 0xFFFF, largest >> 16), 0);
  const GridEncoder encoder = begin_absmax<Element, Format>(job, channel, input, magnitude);
  store_run<Format>(job, channel, input, [&](int index) {
    return encoder.absmax_level(weight_in<Element>(run[index / 2], index % 2));
  });
}

/// The zeros past an edge change nothing, since a grid with a zero point covers 0 in any case.
template <class Element, class Format>
__device__ __forceinline__ void minmax_of_run(const Quantization& job, int channel, int input,
                                              const PackedRun& run) {
  const Range range = range_over_lanes<Element>(run, job.rule.scheme.group_size);
  if (!is_inside(job.dense, channel, input)) return;
  if (!std::isfinite(range.low) || !std::isfinite(range.high))
    report_fault_in_run<Element>(job, channel, input);
  const Grid grid = rule_of<Element, Format>(ZeroKind::point).covering(range);
  const auto zero = static_cast<int>(grid.zero);
  store_grid<Element>(job, channel, input, grid.scale, static_cast<std::uint8_t>(zero));
  const GridEncoder encoder(grid);
  store_run<Format>(job, channel, input, [&](int index) {
    const float quotient = encoder.quotient(weight_in<Element>(run[index / 2], index % 2));
    return grid.nearest_level(quotient, Format::max_code) + zero - Format::middle_code;
  });
}

template <class Element, class Format, ZeroKind Zeros>
__global__ void __launch_bounds__(region_threads) unclipped_rows(const __grid_constant__ Quantization job) {
  const auto inputs = static_cast<int>(job.dense.columns);
  const unsigned regions_in_row = ceil_div(inputs, RowRegion::inputs);
  const auto channel =
      static_cast<int>(blockIdx.x / regions_in_row * RowRegion::channels + threadIdx.x / warp_lanes);
  const auto first_input = static_cast<int>(blockIdx.x % regions_in_row * RowRegion::inputs +
                                            threadIdx.x % warp_lanes * run_inputs);
  if (channel >= job.dense.rows) return;

  // Every load is under way before the first is needed.
  std::array<PackedRun, RowRegion::lane_runs> runs;
#pragma unroll
  for (int run = 0; run < RowRegion::lane_runs; ++run) {
    const int input = first_input + run * warp_lanes * run_inputs;
    const uint4* from = vector_at(job.dense, channel * job.dense.row_stride + input);
    const uint4 front = input < inputs ? from[0] : uint4{};
    const uint4 back = input < inputs ? from[1] : uint4{};
    runs[run] = {front.x, front.y, front.z, front.w, back.x, back.y, back.z, back.w};
  }

#pragma unroll
  for (int run = 0; run < RowRegion::lane_runs; ++run) {
    const int input = first_input + run * warp_lanes * run_inputs;
    if constexpr (Zeros == ZeroKind::symmetric) {
      absmax_of_run<Element, Format>(job, channel, input, runs[run]);
    } else {
      minmax_of_run<Element, Format>(job, channel, input, runs[run]);
    }
  }
}

/// A block's part of a matrix whose channels are contiguous, in shared memory. It is read in whole cache
/// lines, and is as deep as the largest group, so its codes fill whole lines too.
struct ColumnRegion {
  static constexpr int channels = 64;
  static constexpr int inputs = 256;
  static constexpr int runs = inputs / run_inputs;
  static constexpr int row_vectors = channels / vector_weights;

  uint4 vectors[inputs][row_vectors];

  /// Each run has its vectors in another order, which spreads a column over the banks.
  static __device__ unsigned place(unsigned run, unsigned vector) { return vector ^ run % 8; }

  __device__ void fill(const ConstMatrix& dense, int first_channel, int first_input) {
    constexpr int rows_at_once = region_threads / row_vectors;
    const unsigned vector = threadIdx.x % row_vectors;
    const unsigned first_row = threadIdx.x / row_vectors;
    const auto channel = static_cast<int>(first_channel + vector * vector_weights);
    const auto input = static_cast<int>(first_input + first_row);
    const uint4* from = vector_at(dense, input * dense.column_stride + channel);
    const std::int64_t vectors_per_turn = dense.column_stride * (rows_at_once / vector_weights);
    std::array<uint4, inputs / rows_at_once> loaded;
#pragma unroll
    for (int turn = 0; turn < inputs / rows_at_once; ++turn, from += vectors_per_turn) {
      loaded[turn] = is_inside(dense, channel, input + turn * rows_at_once) ? *from : uint4{};
    }
#pragma unroll
    for (int turn = 0; turn < inputs / rows_at_once; ++turn) {
      const unsigned row = first_row + turn * rows_at_once;
      vectors[row][place(row / run_inputs, vector)] = loaded[turn];
    }
  }

  /// A run of two neighbouring channels.
  [[nodiscard]] __device__ std::array<WeightPair, run_inputs> read(unsigned run, unsigned pair) const {
    std::array<WeightPair, run_inputs> pairs;
#pragma unroll
    for (int index = 0; index < run_inputs; ++index) {
      pairs[index] = load<WeightPair>(&vectors[run * run_inputs + index][place(run, pair / 4)], pair % 4);
    }
    return pairs;
  }
};

template <class Element, class Format, CodeForm Form>
__device__ __forceinline__ void encode_two_channels(const Quantization& job, int channel, int input,
                                                    const std::array<WeightPair, run_inputs>& pairs) {
  const WeightPair largest = largest_magnitudes(pairs, job.rule.scheme.group_size);
  if (!is_inside(job.dense, channel, input)) return;
  const std::array<GridEncoder, 2> encoders{
      begin_absmax<Element, Format>(job, channel, input, weight_in<Element>(largest, 0)),
      begin_absmax<Element, Format>(job, channel + 1, input, weight_in<Element>(largest, 1))};
  const auto level = [&](int index, int half) {
    return encoders[half].absmax_level(weight_in<Element>(pairs[index], half));
  };
  if constexpr (Form == CodeForm::pairs) {
    auto codes = pack_levels<Int4, run_inputs / 4>([&](int field) { return level(field / 2, field % 2); });
#pragma unroll
    for (std::uint32_t& word : codes.words) word ^= 0x88888888;  // From unsigned codes to two's complement.
    store(static_cast<std::byte*>(job.codes.data) + channel / 2 * job.codes.row_stride + input, 0, codes);
  } else {
    store_run<Format>(job, channel, input, [&](int index) { return level(index, 0); });
    store_run<Format>(job, channel + 1, input, [&](int index) { return level(index, 1); });
  }
}

template <class Element, class Format, CodeForm Form>
__global__ void __launch_bounds__(region_threads)
    absmax_of_columns(const __grid_constant__ Quantization job) {
  __shared__ ColumnRegion region;
  const unsigned regions_in_row = ceil_div(static_cast<unsigned>(job.dense.rows), ColumnRegion::channels);
  const auto first_channel = static_cast<int>(blockIdx.x % regions_in_row * ColumnRegion::channels);
  const auto first_input = static_cast<int>(blockIdx.x / regions_in_row * ColumnRegion::inputs);
  region.fill(job.dense, first_channel, first_input);
  __syncthreads();  // The region is filled along channels, and read along inputs.

  constexpr int pairs_at_once = region_threads / ColumnRegion::runs;
  const unsigned run = threadIdx.x % ColumnRegion::runs;
#pragma unroll 1
  for (int first_pair = 0; first_pair < ColumnRegion::channels / 2; first_pair += pairs_at_once) {
    const unsigned pair = first_pair + threadIdx.x / ColumnRegion::runs;
    encode_two_channels<Element, Format, Form>(job, static_cast<int>(first_channel + 2 * pair),
                                               static_cast<int>(first_input + run * run_inputs),
                                               region.read(run, pair));
  }
}

}  // namespace garfish::detail::gpu
