#pragma once

#include <cuda.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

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
  int steps;  ///< No group is shorter than this many steps.
  bool symmetric;

  friend constexpr bool operator==(RecordKind, RecordKind) = default;
};

inline constexpr RecordKind symmetric_records{.steps = 4, .symmetric = true};
inline constexpr RecordKind coarse_records{.steps = 4, .symmetric = false};
inline constexpr RecordKind fine_records{.steps = 1, .symmetric = false};

/// Partial sums travel between blocks in pieces of up to 4 octets, to share the cost of addressing them.
constexpr int octets_per_piece(int octets) {
  if (octets % 4 == 0 && octets >= 16) return 4;
  return octets % 2 == 0 && octets >= 4 ? 2 : 1;
}

/// Activations lie in shared memory in boxes: a row of 128 bytes for each token, in TMA's 128-byte swizzle.
inline constexpr int box_inputs = 64;
inline constexpr int box_row_bytes = box_inputs * 2;
inline constexpr int box_steps = box_inputs / step_inputs;
inline constexpr int tile_boxes = tile_inputs / box_inputs;

struct Range {
  int begin;
  int count;
};

/// Cuts a count into parts whose sizes differ by at most one.
class EvenSplit {
 public:
  EvenSplit() = default;
  constexpr EvenSplit(int total, int parts) : size_(total / parts), larger_parts_(total % parts) {}

  constexpr Range operator[](int part) const {
    return {part * size_ + std::min(part, larger_parts_), size_ + (part < larger_parts_ ? 1 : 0)};
  }
  [[nodiscard]] constexpr int largest() const { return (*this)[0].count; }

 private:
  int size_ = 0;
  int larger_parts_ = 0;
};

struct PackedWeights {
  const std::byte* tiles;
  const ChannelEpilogue* epilogues;
  std::int64_t input_tile_stride;
  int tile_bytes;
  std::array<int, tile_steps> record_offsets;  ///< From the start of a tile, for each step.
  ZeroKind zero_kind;
  bool settled;
};

/// Rows are aligned to 16 bytes.
struct Activations {
  const std::uint16_t* data;
  std::int64_t stride;
  int tokens;
  int inputs;
};

struct Destination {
  std::uint16_t* data;
  std::int64_t stride;
  int channels;
  float alpha;
  bool takes_pairs;  ///< Rows are aligned to 4 bytes, and the channel count is even.
};

/// The output is cut into patches, a run of channel tiles by a block of tokens. The blocks of a cluster share
/// a patch and divide the inputs.
struct Schedule {
  EvenSplit channel_tiles;
  EvenSplit input_tiles;
  int channel_blocks;
  int token_blocks;
  int split;
  int split_reciprocal;  ///< 2^16 / split, rounded up.
  int stage_rows;  ///< Input tiles in a stage, a power of two. Each goes to its own row of consumer warps.
  int clusters;
  int stages_in_flight;  ///< The most stages of weights that a block asks for at a time.
  bool fits_in_ring;     ///< A block loads all that it needs without reusing a stage.
};

struct Barriers {
  std::uint64_t weights_landed[max_stages];
  std::uint64_t activations_landed[max_stages];
  std::uint64_t empty[max_stages];
  std::uint64_t partial_sums;
};

/// The 128-byte swizzle needs this alignment.
inline constexpr int ring_offset = 1024;
static_assert(sizeof(Barriers) <= ring_offset);

/// Shared memory is the barriers, each stage's rows of activations, each stage's rows of weights, and the
/// patch's `ChannelEpilogue`s. When the main loop is over, partial sums take the place of the stages.
struct SharedLayout {
  int stages;
  int box_bytes;
  int activation_stage_bytes;
  int weight_row_bytes;
  int weight_stage_bytes;
  int weights_offset;
  int epilogue_offset;
};

struct ProductParams {
  PackedWeights weights;
  Activations x;
  Destination y;
  Schedule schedule;
  SharedLayout shared;
};

/// Only kernels with a `TmaLoader` read these.
struct TensorMaps {
  CUtensorMap activations;
  CUtensorMap dense_weights;
};

inline constexpr int expand_warps = 4;

struct ExpandParams {
  PackedWeights weights;
  std::uint16_t* dense;
  int first_channel_tile;
  int input_tiles;
};

}  // namespace garfish::detail::gpu
