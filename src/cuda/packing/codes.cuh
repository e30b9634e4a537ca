#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/packing/params.hpp"
#include "cuda/ptx/bits.cuh"
#include "cuda/ptx/control.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/stream.cuh"
#include "cuda/ptx/warp.cuh"

// How a warp moves codes into the packed order. In each of its turns a lane loads 32 bytes of one piece's
// inputs, and sorts them into two packed words for each lane of its quad. The quad, which has a span's four
// pieces, swaps those words. That leaves every lane with its whole share of two chunks.
//
// A `Reader` says which 32 bytes a lane loads. A byte is one 8-bit code, or after `join_channels` the 4-bit
// codes of an even and an odd channel at one input, as it is in a packed word.

namespace garfish::detail::gpu {

/// The loads of this many turns are in flight together. A warp's turn moves as many bytes as a span has.
inline constexpr int warp_turns = 4;
inline constexpr int lane_words = 8;
using LaneWords = std::uint32_t[lane_words];

template <class Format>
inline constexpr int piece_inputs = piece_bytes * 8 / Format::bits;

/// Which weight a packed byte holds. A fragment's lane has two words of each piece.
template <class Format>
constexpr TilePosition position_in_piece(int lane, int word, int byte) {
  if (Format::bits == 4)
    return position_of({.lane = lane, .step = word, .reg = byte % 2 * 2, .half = byte / 2});
  return position_of({.lane = lane, .step = 0, .reg = word * 2 + byte % 2, .half = byte / 2});
}

/// A lane loads one piece of each of two neighbouring channels. A warp's turn is half of the channels of two
/// spans, so that it asks L2 for whole lines. `Run` is that of the `SlotOrder`, if the pieces are dealt.
template <class Format, int Run = 0>
class RowReader {
 public:
  using Load = uint4;
  static constexpr int turn_spans = 2;  ///< From a lane's span to that of its next turn.
  static constexpr bool may_be_signed = Run == 0;

  static __device__ __forceinline__ int first_span(int warp) {
    return warp / 2 * warp_turns * turn_spans + lane_index() / 4 % 2;
  }

  /// The lane of the fragment whose chunks this lane stores.
  static __device__ __forceinline__ int fragment_lane(int warp) {
    return warp % 2 * 16 + lane_index() / 8 * 4 + lane_index() % 4;
  }

  __device__ __forceinline__ RowReader(const PackingParams& params, int channel_tile, int warp, int span)
      : turn_stride_(turn_spans * span_pieces * piece_bytes * params.source.band_rows) {
    const CodeSource& source = params.source;
    const int offset = (span * span_pieces + lane_index() % 4) * piece_bytes;
    const int run_offset = offset & (source.run_bytes - 1);
#pragma unroll
    for (int parity = 0; parity < 2; ++parity) {
      const auto output = static_cast<int>(
          params.task.layout.output_of(channel_tile * tile_channels + fragment_lane(warp) / 4 * 2 + parity));
      const int row = output & (source.band_rows - 1);
      has_row_[parity] = output < params.task.weights.outputs();
      rows_[parity] = source.bytes + (output - row) * source.stride +
                      ((offset - run_offset) * source.band_rows + row * source.run_bytes + run_offset);
    }
  }

  /// Calls `function(index, address, is_present)` for each `Load` of a turn.
  template <class Function>
  __device__ __forceinline__ void for_each_load(int turn, const Function& function) const {
#pragma unroll
    for (int parity = 0; parity < 2; ++parity)
      function(parity, rows_[parity] + turn * turn_stride_, has_row_[parity]);
  }

  /// The first four words get the even slots of both rows, and the others the odd ones.
  static __device__ __forceinline__ void join_channels(LaneWords& words) {
    constexpr std::uint32_t low = 0x0F0F0F0F;
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const std::uint32_t even = words[word];
      const std::uint32_t odd = words[4 + word];
      words[word] = select_bits(low, even, odd << 4);
      words[4 + word] = select_bits(low, even >> 4, odd);
    }
  }

  /// Which loaded byte goes to a byte of a word of the quad's lane `to`.
  static constexpr int source_byte(int to, int word, int byte) {
    constexpr SlotOrder dealt{.kind = SlotOrder::Kind::interleaved,
                              .inputs = piece_inputs<Format>,
                              .is_signed = false,
                              .word_slots = 32 / Format::bits,
                              .run = Run};
    const auto [channel, input] = position_in_piece<Format>(to, word, byte);
    const int slot = Run == 0 ? input : static_cast<int>(dealt.slot_of({0, input}));
    return Format::bits == 4 ? slot % 2 * piece_bytes + slot / 2 : channel * piece_bytes + slot;
  }

 private:
  int turn_stride_;
  const std::byte* rows_[2];
  bool has_row_[2];
};

/// A lane loads half of the tile's channels, at those inputs of a piece that one fragment's lane holds. The
/// lanes of a quad then stand for the four pairs of those channels. A strip uses only a part of each 32-byte
/// sector that it loads, so this is slower than `RowReader`.
template <class Format>
class ColumnReader {
 public:
  using Load = std::conditional_t<Format::bits == 4, std::uint32_t, uint2>;
  static constexpr int lane_channels = tile_channels / 2;
  static constexpr int turn_spans = 1;
  static constexpr bool may_be_signed = true;

  static __device__ __forceinline__ int first_span(int warp) { return warp * warp_turns; }

  static __device__ __forceinline__ int fragment_lane(int /*warp*/) {
    return lane_index() / 16 * 16 + lane_index() % 4 * 4 + lane_index() / 4 % 4;
  }

  __device__ __forceinline__ ColumnReader(const PackingParams& params, int channel_tile, int /*warp*/,
                                          int span)
      : stride_(params.source.stride) {
    const int output = channel_tile * tile_channels + lane_index() / 16 * lane_channels;
    const int input =
        (span * span_pieces + lane_index() % 4) * piece_inputs<Format> + lane_index() / 4 % 4 * 2;
    has_channels_ = output < params.task.weights.outputs();
    column_ = params.source.bytes + input * stride_ + output * Format::bits / 8;
  }

  template <class Function>
  __device__ __forceinline__ void for_each_load(int turn, const Function& function) const {
#pragma unroll
    for (int load = 0; load < piece_inputs<Format> / 4; ++load) {
      const int input = turn * span_pieces * piece_inputs<Format> + load / 2 * 8 + load % 2;
      function(load, column_ + input * stride_, has_channels_);
    }
  }

  static __device__ __forceinline__ void join_channels(LaneWords& /*words*/) {}

  static constexpr int source_byte(int to, int word, int byte) {
    const auto [channel, input] = position_in_piece<Format>(4 * to, word, byte);
    return ((input / 8 * 2 + input % 2) * lane_channels + channel) * Format::bits / 8;
  }

 private:
  std::int64_t stride_;
  const std::byte* column_;
  bool has_channels_;
};

/// Word `Word` of those for the quad's lane `To`.
template <class Format, class Reader, int To, int Word>
__device__ __forceinline__ std::uint32_t packed_word(const LaneWords& words) {
  constexpr int from[] = {Reader::source_byte(To, Word, 0), Reader::source_byte(To, Word, 1),
                          Reader::source_byte(To, Word, 2), Reader::source_byte(To, Word, 3)};
  constexpr int selector = from[0] % 4 | (4 + from[1] % 4) << 4 | from[2] % 4 << 8 | (4 + from[3] % 4) << 12;
  std::uint32_t word = permute_bytes(words[from[0] / 4], words[from[1] / 4], selector);
  if constexpr (from[0] / 4 != from[2] / 4 || from[1] / 4 != from[3] / 4)
    word = permute_bytes(word, permute_bytes(words[from[2] / 4], words[from[3] / 4], selector), 0x7610);
  if constexpr (is_integer<Format>) {
    return word;
  } else {
    return Format::pack_word(0, [&](TilePosition place) { return Int4::code_at(&word, place); });
  }
}

template <class Format, class Reader, int To>
__device__ __forceinline__ uint2 packed_words(const LaneWords& words) {
  return {packed_word<Format, Reader, To, 0>(words), packed_word<Format, Reader, To, 1>(words)};
}

/// Value i of a quad's lane j changes places with value j of its lane i.
__device__ __forceinline__ void transpose_in_quad(uint2 (&values)[4]) {
#pragma unroll
  for (int distance = 1; distance <= 2; distance *= 2) {
    const bool is_upper = (lane_index() & distance) != 0;
#pragma unroll
    for (int lower = 0; lower < 4; ++lower) {
      if ((lower & distance) != 0) continue;
      const uint2 low = values[lower];
      const uint2 high = values[lower + distance];
      const uint2 received{__shfl_xor_sync(all_lanes, is_upper ? low.x : high.x, distance),
                           __shfl_xor_sync(all_lanes, is_upper ? low.y : high.y, distance)};
      values[lower] = is_upper ? received : low;
      values[lower + distance] = is_upper ? high : received;
    }
  }
}

/// Packs one warp's share of the codes of a strip.
template <class Format, class Reader>
__device__ __forceinline__ void pack_codes(const PackingParams& params, const Strip& strip, int warp) {
  constexpr int load_words = sizeof(typename Reader::Load) / 4;
  constexpr int tile_spans = Format::tile_code_bytes / span_bytes;
  const PackedLayout& layout = params.task.layout;
  const int pieces = static_cast<int>(params.task.weights.inputs()) / piece_inputs<Format>;
  const int first_span = strip.first_tile * tile_spans + Reader::first_span(warp);
  const int end_span = strip.end_tile * tile_spans;
  if (uniform(first_span) >= end_span) return;
  const Reader reader(params, strip.channel_tile, warp, first_span);
  // The stores use this policy too, which makes packing and the product after it faster in total.
  const std::uint64_t policy = l2_policy(/*read_once=*/true);
  wait_for_previous_kernel();

  LaneWords loaded[warp_turns];
#pragma unroll
  for (int turn = 0; turn < warp_turns; ++turn) {
#pragma unroll
    for (std::uint32_t& word : loaded[turn]) word = params.source.padding;
    const bool has_piece = (first_span + turn * Reader::turn_spans) * span_pieces + lane_index() % 4 < pieces;
    reader.for_each_load(turn, [&](int load, const std::byte* address, bool has_channels) {
      if (has_piece && has_channels) stream_in<load_words>(&loaded[turn][load * load_words], address, policy);
    });
  }

  std::byte* const first_chunk =
      params.task.packed + layout.tile_offset(strip.channel_tile, first_span / tile_spans) +
      (first_span % tile_spans * span_bytes + Reader::fragment_lane(warp) * sizeof(uint4));
#pragma unroll
  for (int turn = 0; turn < warp_turns; ++turn) {
    LaneWords& words = loaded[turn];
    if constexpr (Reader::may_be_signed) {
#pragma unroll
      for (std::uint32_t& word : words) word ^= params.source.sign_flip;
    }
    if constexpr (Format::bits == 4) Reader::join_channels(words);
    uint2 pairs[] = {packed_words<Format, Reader, 0>(words), packed_words<Format, Reader, 1>(words),
                     packed_words<Format, Reader, 2>(words), packed_words<Format, Reader, 3>(words)};
    transpose_in_quad(pairs);

    const int spans = turn * Reader::turn_spans;
    if (first_span + spans >= end_span) continue;
    std::byte* const to =
        first_chunk + layout.tile_offset(0, spans / tile_spans) + spans % tile_spans * span_bytes;
    stream_out(to, {pairs[0].x, pairs[0].y, pairs[1].x, pairs[1].y}, policy);
    stream_out(to + chunk_bytes, {pairs[2].x, pairs[2].y, pairs[3].x, pairs[3].y}, policy);
  }
}

}  // namespace garfish::detail::gpu
