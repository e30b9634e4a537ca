#pragma once

#include <cstddef>
#include <cstdint>

#include "weights/packing.hpp"

namespace garfish::detail::gpu {

/// Codes are read in pieces of 16 bytes of one channel. A span is four pieces of each channel of a tile,
/// which is the whole tile with 4 bits, and half of it with 8.
inline constexpr int piece_bytes = 16;
inline constexpr int span_pieces = 4;
inline constexpr int span_bytes = tile_channels * span_pieces * piece_bytes;

/// Where the given codes are.
struct CodeSource {
  enum class Arrangement : std::int32_t {
    rows,     ///< A channel's inputs follow each other.
    dealt_2,  ///< Like `rows`, but each piece's inputs go to its words in turn, two at a time.
    dealt_4,  ///< The same, four at a time.
    columns,  ///< An input's channels follow each other.
  };

  Arrangement arrangement;
  const std::byte* bytes;
  std::int64_t stride;      ///< Bytes from one row or column to the next.
  int band_rows;            ///< Rows that are interleaved in memory: 1, unless a raw layout has tiles.
  int run_bytes;            ///< Bytes of one row before the next row's. Both are powers of two.
  std::uint32_t padding;    ///< A word of given codes that stand for zero.
  std::uint32_t sign_flip;  ///< XOR with this makes a word of given codes unsigned.
};

struct PackingParams {
  PackingTask task;
  CodeSource source;
  int strip_tiles;  ///< The input tiles of one block.
  int middle_code;
  // Base-2 logarithms, since division is slow.
  int scale_shift;   ///< Of the inputs that a packed scale covers.
  int record_shift;  ///< Of those that a record covers.
  int group_shift;   ///< Of those in a group.
  bool is_chained;   ///< The next kernel may start before this one ends.
};

/// A block's share of the layer: one tile of channels, over a range of input tiles.
struct Strip {
  int channel_tile;
  int first_tile;
  int end_tile;
};

}  // namespace garfish::detail::gpu
