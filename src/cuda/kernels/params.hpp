#pragma once

#include <cuda.h>

#include <array>
#include <cstddef>
#include <cstdint>

#include "cuda/all_reduce/exchange.hpp"
#include "cuda/kernels/splits.hpp"
#include "formats/input_form.hpp"
#include "weights/finish.hpp"
#include "weights/layout.hpp"

// The constants and parameters that the host shares with `product_kernel` and `expand_kernel`.

namespace garfish::detail::gpu {

/// An octet is the 8 tokens of one `mma.sync`, which is also the step between the widths of `wgmma`.
inline constexpr int octet_tokens = 8;
inline constexpr int max_stages = 24;
/// The factors of split-K across blocks, and so the sizes that a cluster may have.
inline constexpr std::array splits{1, 2, 3, 4, 8};
/// Bytes of a warp's f32 accumulators for 16 channels by 8 tokens.
inline constexpr int accumulator_bytes = tile_channels * octet_tokens * 4;
inline constexpr int tile_epilogue_bytes = tile_channels * sizeof(ChannelEpilogue);

/// What a kernel assumes of a tile's records, which hold each group's scales and zeros. The more it assumes,
/// the fewer instructions a weight takes.
struct RecordKind {
  int steps;     ///< No group is shorter than this many steps.
  bool points;   ///< Whether there may be zero points.
  bool offsets;  ///< Whether there may be offsets.

  friend constexpr bool operator==(RecordKind, RecordKind) = default;
};

inline constexpr RecordKind symmetric_records{.steps = 4, .points = false, .offsets = false};
inline constexpr RecordKind point_records{.steps = 4, .points = true, .offsets = false};
inline constexpr RecordKind coarse_records{.steps = 4, .points = true, .offsets = true};
inline constexpr RecordKind fine_records{.steps = 1, .points = true, .offsets = true};

/// Partial sums are sent between blocks in parcels of up to 4 octets, to share the cost of addressing them.
constexpr int octets_per_parcel(int octets) {
  if (octets % 4 == 0 && octets >= 16) return 4;
  return octets % 2 == 0 && octets >= 4 ? 2 : 1;
}

/// Activations lie in shared memory in boxes: a row of 128 bytes for each token, in TMA's 128-byte swizzle.
inline constexpr int box_row_bytes = 128;
/// Tensor cores take this much of a row at a time.
inline constexpr int step_bytes = 32;
inline constexpr int box_steps = box_row_bytes / step_bytes;

constexpr int tile_boxes(InputForm input) {
  return input.is_fp8() ? 1 : 2;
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
  std::int64_t pair_stride;
  std::int64_t parity_stride;
  int channel_tiles;
  int tile_bytes;
  int scale_bytes;                             ///< Bytes of `tile_scales` for each tile.
  std::array<int, tile_steps> record_offsets;  ///< Each step's record, from the start of a tile.
  ZeroKind zero_kind;
  bool settled;
};

/// Up to this many tokens, the `mma` loop is bound by loading weights. Above it, by the tensor cores.
inline constexpr int most_decode_tokens = 16;

/// Up to this many tokens, issuing a TMA copy for each box takes longer than multiplying the box, so one copy
/// loads a whole stage.
inline constexpr int most_whole_stage_tokens = 64;

/// A product's x. Its rows are aligned to 16 bytes.
struct Activations {
  const std::byte* data;
  std::int64_t stride_bytes;
  int tokens;
  int row_bytes;
  /// For FP8 with a scale for each input tile: [input tile][token], in rows aligned to 16 bytes. Or null.
  const float* group_scales;
  std::int64_t group_stride;
  bool copies_whole_stages = false;  ///< One TMA copy loads a whole stage, and not just one box.
};

/// The factors for each token's sums, apart from an alpha that is passed by value. Either may be null.
struct TokenFactors {
  const float* token_scales;
  const float* device_alpha;

  [[nodiscard]] constexpr bool exist() const { return token_scales != nullptr || device_alpha != nullptr; }
  [[nodiscard]] constexpr float operator()(std::int64_t token) const {
    return (token_scales != nullptr ? token_scales[token] : 1) *
           (device_alpha != nullptr ? *device_alpha : 1);
  }
};

/// Above this many tokens, storing to every rank would keep all accumulators live across the loop over ranks.
inline constexpr int most_broadcast_tokens = 64;

/// How the epilogue stores. The first two are unrolled for speed, and the last serves every other case.
enum class StorePath {
  /// No activation, and a lane's two outputs for a token are one aligned word of y and of any residual.
  pairs,
  /// A gate whose activation `has_sigmoid`, for a 16-bit y with no residual.
  sigmoid_gate,
  any,
};

struct Destination {
  void* data;
  std::int64_t stride;
  int columns;
  float alpha;
  TokenFactors factors;
  bool is_f32;
  StorePath path;
  Finish finish;
  Exchange exchange;  ///< If it has ranks, the outputs go to their inboxes and not to `data`.
};

/// With fewer tokens, a block reads too few activations to gain from sharing them with another.
inline constexpr int least_paired_tokens = 128;
static_assert(most_whole_stage_tokens < least_paired_tokens, "a pair shares single boxes, not whole stages");

/// With fewer tokens, a kernel is bound by DRAM, so tapering gains nothing: its patches are even, and no
/// warpgroup skips one.
inline constexpr int least_tapered_tokens = 48;

/// Patches are ordered through a band of this many tokens first, and then along the channels. Those that run
/// at the same time then share both weights and activations in L2.
inline constexpr int band_tokens = 1024;

/// The output is cut into patches, each a run of channel tiles by a block of tokens. The blocks of a cluster
/// either share one patch and divide its inputs (split-K), or are a block pair.
struct Schedule {
  TaperedSplit channel_tiles;
  EvenSplit input_tiles;
  int channel_blocks;  ///< Patches along the channels. A block pair's two count as one.
  int token_blocks;
  /// The tokens that a block loads. The rest of the kernel's tile holds stale bytes, and is never stored.
  int block_tokens;
  int split;             ///< Split-K: the blocks of a cluster, which divide the inputs.
  int split_reciprocal;  ///< 2^16 / split, rounded up.
  /// Input tiles in a stage, a power of two. Each goes to other consumer warps: split-K within the block.
  int stage_depth;
  int clusters;
  int stages_in_flight;  ///< The most stages of weights that a block has requested at one time.
  /// Whether the next kernel may start at once. Usually that is because all of a block's loads fit in the
  /// ring.
  bool releases_early;
  bool paired;  ///< Whether clusters are block pairs; see `BlockPair`.
};

struct Barriers {
  std::uint64_t weights_landed[max_stages];
  std::uint64_t activations_landed[max_stages];
  std::uint64_t empty[max_stages];
  std::uint64_t partial_sums;
  std::uint64_t block_pair;
  int inbox_half;  ///< See `begin_push`.
};

/// The 128-byte swizzle needs this alignment.
inline constexpr int ring_offset = 1024;
static_assert(sizeof(Barriers) <= ring_offset);

/// Where one operand lies in shared memory, for all stages of the ring.
struct RingRegion {
  int offset;
  int stage_bytes;
  int depth_bytes;  ///< For one input tile of a stage.
};

/// Shared memory is the barriers, the regions of the ring, and the patch's `ChannelEpilogue`s. When the main
/// loop is over, partial sums take the place of the ring.
struct SharedLayout {
  int stages;
  int box_bytes;
  RingRegion activations;
  RingRegion weights;
  RingRegion tile_scales;
  RingRegion input_factors;  ///< An input tile's part of the pre-scale, or its tokens' group scales.
  int epilogue_offset;
  int arriving_lanes;  ///< Lanes of each consumer warp that arrive at a barrier: 1, or 32 under racecheck.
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

/// A kernel for tiled weights takes only the `ActivationMap`, and a portable one takes no maps.
struct TensorMaps : ActivationMap {
  /// For row-major weights: one copy loads all of a patch's tiles at one input tile. Patches have two sizes,
  /// and the map for the larger comes first.
  std::array<CUtensorMap, 2> weights;
};

inline constexpr int expand_warps = 4;

struct ExpandParams {
  PackedWeights weights;
  std::uint16_t* dense;
  int first_channel_tile;
  int input_tiles;
  bool applies_factors;  ///< Whether to apply the channels' factors, which must then be powers of two.
};

}  // namespace garfish::detail::gpu
