#pragma once

#include <array>
#include <cstdint>

#include "cuda/quantize/grid_encoder.hpp"
#include "formats/integer.hpp"
#include "quantizer/quantizer.hpp"

// What the fast kernels do with runs of 16-bit weights. In those for `absmax` and `minmax`, a lane has one
// run, and the runs of a group are in neighbouring lanes.

namespace garfish::detail::gpu {

/// Two 16-bit weights, the first in the low half.
using WeightPair = std::uint32_t;
using PackedRun = std::array<WeightPair, run_inputs / 2>;

inline constexpr int vector_weights = sizeof(uint4) / sizeof(Half);

/// The vector that starts at this element.
__device__ __forceinline__ const uint4* vector_at(const ConstMatrix& dense, std::int64_t index) {
  return reinterpret_cast<const uint4*>(static_cast<const Half*>(dense.data) + index);
}

template <class Element>
__device__ __forceinline__ float weight_in(WeightPair pair, int half) {
  return Element{static_cast<std::uint16_t>(pair >> 16 * half)}.to_float();
}

/// The largest magnitude in each half, over the pairs of all the lanes of a group. Magnitudes are ordered as
/// their bits are, with NaN above all. The whole warp must call this.
template <std::size_t Count>
__device__ __forceinline__ WeightPair largest_magnitudes(const std::array<WeightPair, Count>& pairs,
                                                         int group_size) {
  WeightPair largest = 0;
#pragma unroll
  for (const WeightPair pair : pairs) largest = __vmaxu2(largest, pair & 0x7FFF7FFF);
#pragma unroll
  for (int distance = 1; distance < warp_lanes / 2; distance *= 2) {
    const WeightPair other = __shfl_xor_sync(~0U, largest, distance);
    if (distance * run_inputs < group_size) largest = __vmaxu2(largest, other);
  }
  return largest;
}

/// `range_of` a group, over the runs of all the lanes of a group. The whole warp must call this.
template <class Element>
__device__ __forceinline__ Range range_over_lanes(const PackedRun& pairs, int group_size) {
  // Floats are ordered as these signed halves are, with NaNs at the far ends.
  const auto mirrored = [](WeightPair pair) { return pair ^ (pair >> 15 & 0x00010001) * 0x7FFF; };
  WeightPair low = 0x7FFF7FFF;
  WeightPair high = 0x80008000;
#pragma unroll
  for (const WeightPair pair : pairs) {
    low = __vmins2(low, mirrored(pair));
    high = __vmaxs2(high, mirrored(pair));
  }
  // Inverting the low end makes it a maximum too, so that one word holds both.
  WeightPair ends = __vmaxs2(__byte_perm(~low, high, 0x5410), __byte_perm(~low, high, 0x7632));
#pragma unroll
  for (int distance = 1; distance < warp_lanes / 2; distance *= 2) {
    const WeightPair other = __shfl_xor_sync(~0U, ends, distance);
    if (distance * run_inputs < group_size) ends = __vmaxs2(ends, other);
  }
  ends = mirrored(ends ^ 0xFFFF);
  return {weight_in<Element>(ends, 0), weight_in<Element>(ends, 1)};
}

__device__ __forceinline__ void report_fault(const Quantization& job, std::uint64_t fault) {
  if (fault != Quantization::no_fault)
    atomicMin(reinterpret_cast<unsigned long long*>(job.first_fault), fault);
}

/// Out of line, to keep it out of the instruction cache.
template <class Element>
__device__ __noinline__ void report_fault_in_run(const Quantization& job, unsigned channel, unsigned input) {
  report_fault(job, job.first_fault_in<Element>(channel, input, run_inputs));
}

/// Naming the job's own types at compile time removes their branches.
template <class Element, class Format>
__device__ constexpr GridRule rule_of(ZeroKind zero_kind) {
  return {{.weight_type = Format::bits == 4 ? WeightType::int4 : WeightType::int8, .zero_kind = zero_kind},
          Element::dtype};
}

/// Stores a group's scale and zero. Only the group's first lane writes.
template <class Element, class Zero>
__device__ __forceinline__ void store_grid(const Quantization& job, unsigned channel, unsigned input,
                                           float scale, Zero zero) {
  const int group_size = job.rule.scheme.group_size;
  if ((input & (group_size - 1)) != 0) return;
  const unsigned group = input >> (31 - __clz(group_size));
  store(job.scales.data, element_index(job.scales, channel, group), Element::from(scale));
  if (job.zeros.data != nullptr) store(job.zeros.data, element_index(job.zeros, channel, group), zero);
}

/// Fits and stores the grid of the run's group.
template <class Element, class Format>
__device__ __forceinline__ GridEncoder begin_absmax(const Quantization& job, unsigned channel, unsigned input,
                                                    float magnitude) {
  if (!std::isfinite(magnitude)) report_fault_in_run<Element>(job, channel, input);
  const Grid grid = rule_of<Element, Format>(ZeroKind::symmetric).absmax(magnitude);
  store_grid<Element>(job, channel, input, grid.scale, Element{});
  return GridEncoder(grid);
}

/// Words of codes that are stored by one instruction.
template <int Count>
struct alignas(4 * Count) CodeWords {
  std::uint32_t words[Count];
};

/// Packs `level_at(0)`, `level_at(1)` and so on into `Count` words of unsigned codes.
template <class Format, int Count, class LevelAt>
__device__ __forceinline__ CodeWords<Count> pack_levels(const LevelAt& level_at) {
  constexpr int word_codes = 32 / Format::bits;
  CodeWords<Count> codes;
#pragma unroll
  for (int word = 0; word < Count; ++word) {
    // Every field starts at the middle code, so adding a negative level borrows nothing from the next.
    codes.words[word] = ~0U / Format::max_code * Format::middle_code;
#pragma unroll
    for (int field = 0; field < word_codes; ++field) {
      codes.words[word] += static_cast<std::uint32_t>(level_at(word * word_codes + field))
                           << field * Format::bits;
    }
  }
  return codes;
}

/// Stores a run in the form `CodeForm::rows`.
template <class Format, class LevelAt>
__device__ __forceinline__ void store_run(const Quantization& job, unsigned channel, unsigned input,
                                          const LevelAt& level_at) {
  const std::uint64_t run = static_cast<std::uint64_t>(channel * job.codes.row_stride + input) / run_inputs;
  store(job.codes.data, run, pack_levels<Format, run_inputs * Format::bits / 32>(level_at));
}

}  // namespace garfish::detail::gpu
