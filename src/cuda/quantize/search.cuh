#pragma once

#include "cuda/quantize/run.cuh"

// `search` for 16-bit weights in whole runs that can be read in aligned vectors, on grids without offsets. It
// is the CPU's search, a thread for each group, with the types and the kind of zero fixed at compile time.

namespace garfish::detail::gpu {

inline constexpr int search_threads = 128;

/// Has the members of `DenseGroup`.
template <class Element>
struct AlignedGroup {
  static constexpr const float* importance = nullptr;

  const uint4* vectors;
  int size;

  [[nodiscard]] __device__ __forceinline__ WeightRun<float> run_at(int start) const {
    const uint4 front = vectors[start / vector_weights];
    const uint4 back = vectors[start / vector_weights + 1];
    const PackedRun pairs{front.x, front.y, front.z, front.w, back.x, back.y, back.z, back.w};
    WeightRun<float> run;
#pragma unroll
    for (int index = 0; index < run_inputs; ++index)
      run[index] = weight_in<Element>(pairs[index / 2], index % 2);
    return run;
  }

  static constexpr int count_at(int /*start*/) { return run_inputs; }

  static __device__ __forceinline__ auto encoder(Grid grid, float max_code) {
    return [=, divider = GridEncoder(grid)](float weight) {
      return grid.nearest_level(divider.quotient(weight), max_code);
    };
  }
};

template <class Element, class Format, ZeroKind Zeros>
__global__ void __launch_bounds__(search_threads, 5) search_rows(const __grid_constant__ Quantization job) {
  const std::int64_t item = std::int64_t{blockIdx.x} * search_threads + threadIdx.x;
  if (item >= job.count()) return;
  const auto channel = static_cast<int>(item / job.groups());
  const auto input = static_cast<int>(item % job.groups()) * job.group_size();
  const AlignedGroup<Element> weights{vector_at(job.dense, channel * job.dense.row_stride + input),
                                      min(job.group_size(), static_cast<int>(job.dense.columns) - input)};
  const Range range = range_of(weights);
  if (!std::isfinite(range.low) || !std::isfinite(range.high)) {
    report_fault(job, job.first_fault_in<Element>(channel, input, weights.size));
    return;
  }
  const Grid grid = ClippingSearch(rule_of<Element, Format>(Zeros), range).best_grid(weights);
  const auto zero = static_cast<int>(grid.zero);
  store_grid<Element>(job, channel, input, grid.scale, static_cast<std::uint8_t>(zero));
  const auto level_of = weights.encoder(grid, Format::max_code);
#pragma unroll 1
  for (int start = 0; start < weights.size; start += run_inputs) {
    const WeightRun<float> run = weights.run_at(start);
    store_run<Format>(job, channel, input + start,
                      [&](int index) { return level_of(run[index]) + zero - Format::middle_code; });
  }
}

}  // namespace garfish::detail::gpu
