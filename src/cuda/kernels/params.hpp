#pragma once

#include <cuda.h>

#include <array>
#include <cstddef>
#include <cstdint>

#include "cuda/all_reduce/exchange.hpp"
#include "cuda/kernels/splits.hpp"
#include "weights/layout.hpp"

// What the host and the kernels agree on.

namespace garfish::detail::gpu {

inline constexpr int octet_tokens = 8;
inline constexpr int max_stages = 24;
/// The sizes that a cluster may have.
inline constexpr std::array splits{1, 2, 3, 4, 8};
/// Bytes of a warp's f32 sums for 16 channels by 8 tokens.
inline constexpr int sum_fragment_bytes = tile_channels * octet_tokens * 4;
inline constexpr int tile_epilogue_bytes = tile_channels * sizeof(ChannelEpilogue);

/// What a kernel assumes of a tile's records. The more it assumes, the fewer instructions a weight takes.
struct RecordKind {
  int steps;     ///< No group is shorter than this many steps.
  bool points;   ///< They may have zero points.
  bool offsets;  ///< They may have offsets.

  friend constexpr bool operator==(RecordKind, RecordKind) = default;
};

inline constexpr RecordKind symmetric_records{.steps = 4, .points = false, .offsets = false};
inline constexpr RecordKind point_records{.steps = 4, .points = true, .offsets = false};
inline constexpr RecordKind coarse_records{.steps = 4, .points = true, .offsets = true};
inline constexpr RecordKind fine_records{.steps = 1, .points = true, .offsets = true};

/// Partial sums travel between blocks in pieces of up to 4 octets, to share the cost of addressing them.
constexpr int octets_per_piece(int octets) {
  if (octets % 4 == 0 && octets >= 16) return 4;
  return octets % 2 == 0 && octets >= 4 ? 2 : 1;
}

/// What a kernel takes as activations.
enum class InputKind {
  wide,        ///< 16-bit, ready to multiply.
  pre_scaled,  ///< 16-bit, which the kernel itself multiplies by the pre-scale.
  fp8,
};

/// Activations lie in shared memory in boxes: a row of 128 bytes for each token, in TMA's 128-byte swizzle.
inline constexpr int box_row_bytes = 128;
/// Tensor cores take this much of a row at a time.
inline constexpr int step_bytes = 32;
inline constexpr int box_steps = box_row_bytes / step_bytes;

constexpr int tile_boxes(InputKind input) {
  return input == InputKind::fp8 ? 1 : 2;
}

inline constexpr int tile_scale_bytes = tile_channels * sizeof(float);
inline constexpr int tile_pre_scale_bytes = tile_inputs * 2;

struct PackedWeights {
  const std::byte* tiles;
  const ChannelEpilogue* epilogues;
  const float* tile_scales;  ///< Null unless the layout has them.
  const std::uint16_t* pre_scale;
  std::int64_t input_tile_stride;
  std::int64_t channel_tile_stride;
  int channel_tiles;
  int tile_bytes;
  int scale_bytes;                             ///< Of `tile_scales`, for a tile.
  std::array<int, tile_steps> record_offsets;  ///< From the start of a tile, for each step.
  ZeroKind zero_kind;
  bool settled;
};

/// Wider kernels take longer to multiply a box than their loader takes to ask for one.
inline constexpr int most_whole_stage_tokens = 64;

/// Rows are aligned to 16 bytes.
struct Activations {
  const std::byte* data;
  std::int64_t stride_bytes;
  int tokens;
  int row_bytes;
  /// For FP8 with a scale for each input tile: [input tile][token], in rows aligned to 16 bytes. Or null.
  const float* group_scales;
  std::int64_t group_stride;
  bool copies_whole_stages = false;  ///< One copy through the tensor map is a stage, not a box.
};

/// What multiplies each token's sums, besides an alpha that came by value. Either may be null.
struct TokenFactors {
  const float* token_scales;
  const float* device_alpha;

  [[nodiscard]] constexpr bool exist() const { return token_scales != nullptr || device_alpha != nullptr; }
  [[nodiscard]] constexpr float operator()(std::int64_t token) const {
    return (token_scales != nullptr ? token_scales[token] : 1) *
           (device_alpha != nullptr ? *device_alpha : 1);
  }
};

/// Wider kernels store a tile to one place only, so that they keep no sums once they are stored.
inline constexpr int most_broadcast_tokens = 64;

struct Destination {
  std::uint16_t* data;
  std::int64_t stride;
  int channels;
  float alpha;
  TokenFactors factors;
  bool takes_pairs;   ///< Rows are aligned to 4 bytes, and the channel count is even.
  Exchange exchange;  ///< If it has ranks, their inboxes take the place of `data`.
};

/// Narrower kernels read too few activations to gain from sharing them.
inline constexpr int least_paired_tokens = 128;
static_assert(most_whole_stage_tokens < least_paired_tokens, "a pair shares single boxes, not whole stages");

/// Narrower kernels mostly wait for DRAM. Their patches are all even, and no warpgroup sits one out.
inline constexpr int least_tapered_tokens = 48;

/// Patches run through a band of tokens before they move along the channels, so that those in progress at one
/// time share both weights and activations in L2.
inline constexpr int band_tokens = 1024;

/// The output is cut into patches, a run of channel tiles by a block of tokens. The blocks of a cluster share
/// a patch and divide the inputs, unless they are a pair.
struct Schedule {
  TaperedSplit channel_tiles;
  EvenSplit input_tiles;
  int channel_blocks;  ///< A pair's two count as one.
  int token_blocks;
  int block_tokens;  ///< What a block loads. The rest of a kernel's tokens are stale bytes, and never stored.
  int split;
  int split_reciprocal;  ///< 2^16 / split, rounded up.
  int stage_rows;  ///< Input tiles in a stage, a power of two. Each goes to its own row of consumer warps.
  int clusters;
  int stages_in_flight;  ///< The most stages of weights that a block asks for at a time.
  bool fits_in_ring;     ///< A block loads all that it needs without reusing a stage.
  bool paired;  ///< Two blocks take neighbouring patches, and each loads half of the activations for both.
};

struct Barriers {
  std::uint64_t weights_landed[max_stages];
  std::uint64_t activations_landed[max_stages];
  std::uint64_t empty[max_stages];
  std::uint64_t partial_sums;
  std::uint64_t pair;
  int inbox_half;  ///< See `begin_push`.
};

/// The 128-byte swizzle needs this alignment.
inline constexpr int ring_offset = 1024;
static_assert(sizeof(Barriers) <= ring_offset);

/// One operand's part of every stage.
struct RingRegion {
  int offset;
  int stage_bytes;
  int row_bytes;
};

/// Shared memory is the barriers, the regions of the ring, and the patch's `ChannelEpilogue`s. When the main
/// loop is over, partial sums take the place of the ring.
struct SharedLayout {
  int stages;
  int box_bytes;
  RingRegion activations;
  RingRegion weights;
  RingRegion tile_scales;
  RingRegion input_factors;  ///< A row's part of the pre-scale, or its tokens' group scales.
  int epilogue_offset;
  int arriving_lanes;  ///< Of each consumer warp, at the barriers that wait for all of those.
};

struct ProductParams {
  PackedWeights weights;
  Activations x;
  Destination y;
  Schedule schedule;
  SharedLayout shared;
};

struct ActivationMap {
  CUtensorMap activations;
};

/// A kernel takes as much of this as its loader reads.
struct TensorMaps : ActivationMap {
  /// A copy is all of a patch's row-major tiles at one depth: first for the larger patches, then the smaller.
  std::array<CUtensorMap, 2> weights;
};

inline constexpr int expand_warps = 4;

struct ExpandParams {
  PackedWeights weights;
  std::uint16_t* dense;
  int first_channel_tile;
  int input_tiles;
};

}  // namespace garfish::detail::gpu
