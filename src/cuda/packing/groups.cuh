#pragma once

#include <algorithm>
#include <cstdint>

#include "cuda/packing/params.hpp"
#include "cuda/ptx/control.cuh"

namespace garfish::detail::gpu {

/// The summaries of a tile's channels, which the threads of a block gather.
struct SharedSummaries {
  std::uint32_t largest[tile_channels];  ///< Floats that are not negative are ordered as their bits are.
  std::uint32_t faults[tile_channels];
};

/// Packs all of a strip but its codes, with the first `Threads` threads of the block. A thread keeps to one
/// channel. Records depend on all of their channel's scales, so every strip reads those, and none waits for
/// another.
template <int Threads>
class GroupPacker {
 public:
  __device__ __forceinline__ GroupPacker(const PackingParams& params, const Strip& strip)
      : params_(params), strip_(strip) {}

  __device__ __forceinline__ void run(SharedSummaries& shared) const {
    if (thread_in_channel_ == 0) shared.largest[channel_in_tile_] = shared.faults[channel_in_tile_] = 0;
    sync_first_threads<Threads>();
    if (has_output() && stores_epilogue() && layout_.spec.has_bias) prefetch_bias();
    wait_for_previous_kernel();
    if (params_.is_chained) release_next_kernel();

    if (has_output()) {
      GroupSummary part;
      with_types([&]<class Scale, class Format>(Scale, Format) { part = summarize<Scale, Format>(); });
      atomicMax(&shared.largest[channel_in_tile_], bits_of(part.largest));
      if (!part.is_valid) atomicOr(&shared.faults[channel_in_tile_], 1U);
    }
    sync_first_threads<Threads>();
    const GroupSummary summary{float_from_bits(shared.largest[channel_in_tile_]),
                               shared.faults[channel_in_tile_] == 0};

    const int shift = task_.rebasing(output_, summary);
    with_types([&]<class Scale, class Format>(Scale, Format) {
      store_records<Scale, Format>(shift);
      if (Format::rebases_scales && layout_.keeps_given_scales) keep_given_scales<Scale, Format>();
    });
    if (!stores_epilogue()) return;
    task_.store_epilogue(channel_, summary);
    if (layout_.spec.has_channel_scale && has_output())
      store(task_.packed + layout_.channel_scale_offset, output_, weights_.channel_scale_of(output_));
  }

 private:
  using GroupValues = PackingTask::GroupValues;

  static constexpr int channel_threads = Threads / tile_channels;
  static constexpr int batch = 4;  ///< Loads of one thread that are in flight together.

  [[nodiscard]] __device__ __forceinline__ bool has_output() const { return output_ < weights_.outputs(); }
  [[nodiscard]] __device__ __forceinline__ bool stores_epilogue() const {
    return strip_.first_tile == 0 && thread_in_channel_ == 0;
  }

  template <class Format>
  [[nodiscard]] __device__ __forceinline__ bool has(ZeroKind kind) const {
    return is_integer<Format> && weights_.scheme.zero_kind == kind;
  }

  /// Calls `function` with the type of the given scales and their format. `Int8` has the records of `Int4`.
  template <class Function>
  __device__ __forceinline__ void with_types(const Function& function) const {
    const DType dtype = weights_.scales.dtype;
    if (dtype == DType::bf16) return function(BFloat16{}, Int4{});
    if (dtype == DType::f16) return function(Half{}, Int4{});
    if (dtype == DType::f32) return function(Single{}, Int4{});
    if (dtype == DType::e4m3) return function(E4m3{}, Nvfp4{});
    function(E8m0{}, Mxfp4{});
  }

  /// The bias is read last, and would otherwise add the latency of DRAM once more.
  __device__ __forceinline__ void prefetch_bias() const {
    const ConstMatrix& bias = weights_.bias;
    prefetch(static_cast<const std::byte*>(bias.data) +
             element_index(bias, 0, output_) * byte_width(bias.dtype));
  }

  [[nodiscard]] __device__ __forceinline__ int zero_point(std::uint8_t byte) const {
    return is_signed_integer(weights_.zeros.dtype) ? static_cast<std::int8_t>(byte) + params_.middle_code
                                                   : byte;
  }

  /// Loads a batch of an output's groups, all in flight together. The last group stands in for any past it.
  template <class Scale, class Format, class GroupAt>
  __device__ __forceinline__ void load_groups(GroupValues (&values)[batch], int output,
                                              const GroupAt& group_at) const {
    const auto load_all = [&]<class Value>(Value(&to)[batch], const ConstMatrix& part) {
      const Value* row = static_cast<const Value*>(part.data) + output * part.row_stride;
#pragma unroll
      for (int index = 0; index < batch; ++index)
        to[index] = row[std::min(group_at(index), groups_ - 1) * part.column_stride];
    };
    Scale scales[batch];
    Scale offsets[batch] = {};
    std::uint8_t points[batch] = {};
    load_all(scales, weights_.scales);
    if (has<Format>(ZeroKind::offset)) load_all(offsets, weights_.zeros);
    if (has<Format>(ZeroKind::point)) load_all(points, weights_.zeros);
#pragma unroll
    for (int index = 0; index < batch; ++index)
      values[index] = {scales[index].to_float(), offsets[index].to_float(), zero_point(points[index])};
  }

  template <class Scale, class Format>
  [[nodiscard]] __device__ __forceinline__ GroupSummary summarize() const {
    GroupSummary summary;
#pragma unroll 1
    for (int first = thread_in_channel_; first < groups_; first += batch * channel_threads) {
      GroupValues values[batch];
      load_groups<Scale, Format>(values, output_, [&](int index) { return first + index * channel_threads; });
#pragma unroll
      for (const GroupValues& group : values) {
        summary.add_scale(weights_.scheme, group.scale);
        if (has<Format>(ZeroKind::offset)) summary.add_offset(layout_, group.offset);
        if (has<Format>(ZeroKind::point)) summary.add_zero_point(params_.middle_code, group.zero_point);
      }
    }
    return summary;
  }

  template <class Scale, class Format>
  __device__ __forceinline__ void store_records(int shift) const {
    // A thread's scales are whole tiles apart, and so have the same place in each.
    static_assert(channel_threads % tile_steps == 0);
    const int step = channel_threads << params_.scale_shift;
    const int start = strip_.first_tile * tile_inputs + (thread_in_channel_ << params_.scale_shift);
    const int end = strip_.end_tile * tile_inputs;
    const int inputs = has_output() ? static_cast<int>(weights_.inputs()) : 0;
    const std::int64_t record_stride = layout_.tile_offset(0, step / tile_inputs);
    std::byte* record =
        task_.packed + layout_.tile_offset(strip_.channel_tile, start / tile_inputs) +
        (layout_.tile_code_bytes + (start % tile_inputs >> params_.record_shift) * layout_.record_bytes);
#pragma unroll 1
    for (int first = start; first < end; first += batch * step) {
      GroupValues values[batch];
      load_groups<Scale, Format>(values, has_output() ? output_ : 0,
                                 [&](int index) { return (first + index * step) >> params_.group_shift; });
#pragma unroll
      for (int index = 0; index < batch; ++index, record += record_stride) {
        const int input = first + index * step;
        if (input >= inputs) values[index] = {.zero_point = params_.middle_code};
        if (input < end) task_.store_group<Format>(record, {channel_in_tile_, start}, values[index], shift);
      }
    }
  }

  /// Stores the scales and offsets as they were given. Those copies are row-major, so here neighbouring
  /// threads take consecutive groups of one channel.
  template <class Scale, class Format>
  __device__ __forceinline__ void keep_given_scales() const {
    const int start = (strip_.first_tile * tile_inputs >> params_.group_shift) + thread_ % channel_threads;
    const int end = std::min(groups_, ((strip_.end_tile * tile_inputs - 1) >> params_.group_shift) + 1);
    const std::int64_t output =
        layout_.output_of(strip_.channel_tile * tile_channels + thread_ / channel_threads);
    if (output >= weights_.outputs()) return;
    Scale* scales = reinterpret_cast<Scale*>(task_.packed + layout_.given_scales_offset) + output * groups_;
    Scale* offsets = reinterpret_cast<Scale*>(task_.packed + layout_.given_offsets_offset) + output * groups_;
#pragma unroll 1
    for (int first = start; first < end; first += batch * channel_threads) {
      GroupValues values[batch];
      load_groups<Scale, Format>(values, static_cast<int>(output),
                                 [&](int index) { return first + index * channel_threads; });
#pragma unroll
      for (int index = 0; index < batch; ++index) {
        const int group = first + index * channel_threads;
        if (group >= end) break;
        scales[group] = Scale::from(values[index].scale);
        if (has<Format>(ZeroKind::offset)) offsets[group] = Scale::from(values[index].offset);
      }
    }
  }

  const PackingParams& params_;
  Strip strip_;
  const PackingTask& task_ = params_.task;
  const PackedLayout& layout_ = task_.layout;
  const WeightsView& weights_ = task_.weights;
  int groups_ = static_cast<int>(weights_.scales.columns);
  int thread_ = static_cast<int>(threadIdx.x);
  int channel_in_tile_ = static_cast<int>(threadIdx.x % tile_channels);
  int thread_in_channel_ = static_cast<int>(threadIdx.x / tile_channels);
  int channel_ = strip_.channel_tile * tile_channels + channel_in_tile_;
  int output_ = static_cast<int>(layout_.output_of(channel_));
};

}  // namespace garfish::detail::gpu
