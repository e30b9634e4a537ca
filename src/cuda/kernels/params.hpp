#pragma once

#include <cuda.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "weights/layout.hpp"

// What the host and the kernels agree on.

namespace garfish::detail::gpu {

inline constexpr int octet_tokens = 8;
inline constexpr int max_stages = 16;
inline constexpr int max_split = 8;
/// Bytes of a warp's f32 sums for 16 channels by 8 tokens.
inline constexpr int sum_fragment_bytes = tile_channels * octet_tokens * 4;
inline constexpr int tile_epilogue_bytes = tile_channels * sizeof(ChannelEpilogue);

/// Kernels read a tile's records every 4 steps, or every step where groups are finer than that.
inline constexpr int coarse_record_steps = 4;
inline constexpr int fine_record_steps = 1;

inline constexpr int decode_consumer_warps = 8;
inline constexpr int decode_max_warp_tiles = 4;
/// A token's inputs of one tile, and 16 more bytes so that `ldmatrix` finds 8 tokens in different banks.
inline constexpr int decode_token_bytes = tile_inputs * 2 + 16;

/// The batch kernel's activations arrive in boxes as wide as the 128-byte swizzle.
inline constexpr int box_inputs = 64;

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
  int record_bytes;
  int record_step_shift;  ///< A step's record is number `step >> record_step_shift` of its tile.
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
  int tokens;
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
  int warp_columns;  ///< Decode kernel: warps that divide a patch's channels. The others divide each stage.
};

/// Dynamic shared memory is each stage's activations, then each stage's weights. When the loop is over,
/// partial sums take their place. The patch's `ChannelEpilogue`s come last.
struct SharedLayout {
  int stages;
  int activation_stage_bytes;
  int weight_stage_bytes;
  int epilogue_offset;
};

struct ProductParams {
  PackedWeights weights;
  Activations x;
  Destination y;
  Schedule schedule;
  SharedLayout shared;
  int knob;
};

inline constexpr int expand_warps = 4;

struct ExpandParams {
  PackedWeights weights;
  std::uint16_t* dense;
  int first_channel_tile;
  int input_tiles;
};

}  // namespace garfish::detail::gpu
