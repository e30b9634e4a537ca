#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "cuda/ptx/control.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/pairs.cuh"
#include "cuda/rows/rounding.cuh"
#include "cuda/rows/run.cuh"

// The sources of `row_kernel` that only read x. Each has `run_at(position)`, and the `largest()` magnitude of
// the row. Both first issue the loads that do not depend on the previous kernel, and then wait for it.

namespace garfish::detail::gpu {

/// The traits of a source of `row_kernel`, with the values that most sources have.
struct SourceDefaults {
  static constexpr bool is_rounded = false;
  static constexpr bool may_round = true;
  /// Whether the pass may write rows that are ragged, unaligned or of f32.
  static constexpr bool writes_anywhere = false;
  static constexpr int most_threads = most_row_threads;
  /// Two blocks limit a thread to 32 registers. Some GPUs other than Hopper cannot hold that many threads.
  static constexpr int blocks_per_multiprocessor = since_hopper ? 2 : 1;
};

__device__ __forceinline__ uint4* shared_row() {
  extern __shared__ uint4 runs[];
  return runs;
}

/// The whole block copies an aligned row of whole runs, since scattered reads are far quicker from there.
template <class Element>
__device__ __forceinline__ const Element* copy_to_shared(const Element* row, int inputs) {
#pragma unroll 4
  for (int input = first_position(); input < inputs; input += position_step())
    copy_16_async_if(true, shared_address(shared_row() + input / Run::length), row + input);
  wait_for_copies();
  __syncthreads();
  return reinterpret_cast<const Element*>(shared_row());
}

template <class Source>
__device__ __forceinline__ float largest_of_runs(const Source& source, int positions) {
  float largest = 0;
#pragma unroll 1
  for (int position = first_position(); position < positions; position += position_step())
    largest = std::fmax(largest, source.run_at(position).largest());
  return largest_in_block(largest);
}

/// 16-bit, in aligned rows of whole runs, with no order.
template <class Element>
class AlignedSource : public SourceDefaults {
 public:
  __device__ __forceinline__ AlignedSource(const RowPass& pass, bool /*in_shared*/)
      : pass_(pass), row_(row_of<const std::uint16_t>(pass.x)) {}

  [[nodiscard]] static constexpr bool is_for_f16() { return is_half<Element>; }

  [[nodiscard]] __device__ __forceinline__ Run run_at(int position) const {
    Run run{};
    const bool exists = position < inputs();
    if (exists && pass_.pre_scale != nullptr) prefetch(pass_.pre_scale + position);
    wait_for_previous_kernel();
    if (!exists) return run;
    const auto loaded = load<uint4>(row_ + position);
    const std::uint32_t pairs[] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
    for (int pair = 0; pair < Run::length / 2; ++pair) {
      float2 values = floats_from_pair<Element>(pairs[pair]);
      if (pass_.pre_scale != nullptr) {
        const auto factors = load<float2>(pass_.pre_scale + position, pair);
        values =
            floats_from_pair<Element>(pair_from_floats<Element>(values.x * factors.x, values.y * factors.y));
      }
      run.values[2 * pair] = values.x;
      run.values[2 * pair + 1] = values.y;
    }
    return run;
  }

  [[nodiscard]] __device__ __forceinline__ float largest() const {
    if (pass_.pre_scale != nullptr) return largest_of_runs(*this, inputs());
    wait_for_previous_kernel();
    constexpr int loads_at_once = 4;
    std::uint32_t pair = 0;
#pragma unroll 1
    for (int first = first_position(); first < inputs(); first += loads_at_once * position_step()) {
#pragma unroll
      for (int turn = 0; turn < loads_at_once; ++turn) {
        const int input = std::min(first + turn * position_step(), inputs() - Run::length);
        pair = larger_magnitudes(pair, load<uint4>(row_ + input));
      }
    }
    const float2 both = floats_from_pair<Element>(pair);
    return largest_in_block(std::fmax(both.x, both.y));
  }

 private:
  [[nodiscard]] __device__ __forceinline__ int inputs() const { return static_cast<int>(pass_.x.columns); }

  const RowPass& pass_;
  const std::uint16_t* row_;
};

/// 16-bit, with any strides and any order. With `in_shared` it reads a copy in shared memory.
template <class Element>
class GatherSource : public SourceDefaults {
 public:
  __device__ __forceinline__ GatherSource(const RowPass& pass, bool in_shared)
      : pass_(pass), row_(row_of<const Element>(pass.x)) {
    if (!in_shared) return;
    // Prefetch the order, or each iteration would wait for DRAM after the row has arrived.
#pragma unroll 1
    for (int position = first_position(); has_order(position); position += position_step())
      prefetch(pass.order + position);
    wait_for_previous_kernel();
    row_ = copy_to_shared(row_, static_cast<int>(pass.x.columns));
  }

  [[nodiscard]] static constexpr bool is_for_f16() { return is_half<Element>; }

  [[nodiscard]] __device__ __forceinline__ Run run_at(int position) const {
    const int4 first = inputs_at(position);
    const int4 second = inputs_at(position + 4);
    wait_for_previous_kernel();
    Run run{{value_of(first.x), value_of(first.y), value_of(first.z), value_of(first.w), value_of(second.x),
             value_of(second.y), value_of(second.z), value_of(second.w)}};
    if (pass_.pre_scale == nullptr) return run;
    // The order is read again, since there are no registers to keep it in.
#pragma unroll
    for (int index = 0; index < Run::length; ++index) {
      const int input = has_order(position) ? pass_.order[position + index] : position + index;
      if (exists(input))
        run.values[index] = Element::from(run.values[index] * pass_.pre_scale[input]).to_float();
    }
    return run;
  }

  [[nodiscard]] __device__ __forceinline__ float largest() const {
    return largest_of_runs(*this, positions_of(pass_));
  }

 private:
  [[nodiscard]] __device__ __forceinline__ bool has_order(int position) const {
    return pass_.order != nullptr && position < positions_of(pass_);
  }

  [[nodiscard]] __device__ __forceinline__ int4 inputs_at(int position) const {
    if (has_order(position)) return load<int4>(pass_.order + position);
    return {position, position + 1, position + 2, position + 3};
  }

  /// Padding reads the last input and drops it. Loads with no condition are quicker to issue.
  [[nodiscard]] __device__ __forceinline__ float value_of(int input) const {
    const unsigned read = std::min(static_cast<unsigned>(input), static_cast<unsigned>(pass_.x.columns) - 1);
    const float value = row_[read * pass_.x.column_stride].to_float();
    return exists(input) ? value : 0;
  }

  [[nodiscard]] __device__ __forceinline__ bool exists(int input) const {
    return static_cast<unsigned>(input) < static_cast<unsigned>(pass_.x.columns);
  }

  const RowPass& pass_;
  const Element* row_;
};

/// e4m3 or e2m1, with any strides. Runs are levels, and `largest` is of the scales.
class RoundedSource : public SourceDefaults {
 public:
  static constexpr bool is_rounded = true;

  __device__ __forceinline__ RoundedSource(const RowPass& pass, bool /*in_shared*/) : pass_(pass) {}

  [[nodiscard]] __device__ __forceinline__ bool is_for_f16() const { return pass_.to.dtype == DType::f16; }

  [[nodiscard]] __device__ __forceinline__ Run run_at(int position) const {
    wait_for_previous_kernel();
    const std::uint64_t codes = codes_at(position);
    Run run{};
#pragma unroll
    for (int index = 0; index < Run::length; ++index) {
      run.values[index] = pass_.x.dtype == DType::e4m3
                              ? E4m3{static_cast<std::uint8_t>(codes >> 8 * index)}.to_float()
                              : E2m1{static_cast<std::uint8_t>(codes >> 4 * index & 15)}.to_float();
    }
    return run;
  }

  [[nodiscard]] __device__ __forceinline__ float largest() const {
    wait_for_previous_kernel();
    float result = 0;
#pragma unroll 1
    for (auto group = static_cast<int>(threadIdx.x); group < pass_.given_scales.scales.columns;
         group += static_cast<int>(blockDim.x))
      result = std::fmax(result, std::fabs(pass_.given_scales(blockIdx.x, group)));
    return largest_in_block(result);
  }

 private:
  /// A run's codes, packed as they would be in a contiguous row.
  [[nodiscard]] __device__ __forceinline__ std::uint64_t codes_at(int position) const {
    const ConstMatrix& x = pass_.x;
    const int bits = x.dtype == DType::e4m3 ? 8 : 4;
    const std::int64_t first = element_index(x, blockIdx.x, position);
    if (x.column_stride == 1 && position + Run::length <= x.columns && first % Run::length == 0 &&
        reinterpret_cast<std::uintptr_t>(x.data) % Run::length == 0) {
      return bits == 8 ? load<std::uint64_t>(x.data, first / Run::length)
                       : load<std::uint32_t>(x.data, first / Run::length);
    }
    std::uint64_t codes = 0;
#pragma unroll 1
    for (int index = 0; index < Run::length && position + index < x.columns; ++index)
      codes |= std::uint64_t{load_bits(x.data, x.dtype, first + index * x.column_stride)} << index * bits;
    return codes;
  }

  const RowPass& pass_;
};

}  // namespace garfish::detail::gpu
