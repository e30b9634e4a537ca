#pragma once

#include <vector_types.h>

#include <array>
#include <cstdint>

// The protocol of the all-reduce over peer memory. A rank's part is its own term of the sum.
//
// A rank writes its part straight into the inboxes of others. Between calls every word of an inbox is
// `empty_word`, which no part holds, so a word shows by itself that it has arrived: there is no flag and no
// fence. The reader empties it again. Calls alternate between two halves, and a rank cannot be two calls
// ahead of another, since each call needs every rank's part.

namespace garfish::detail::gpu {

inline constexpr int max_peer_ranks = 8;
inline constexpr int max_reducing_blocks = 256;

/// Eight neighbouring elements of a row.
using Packet = uint4;
inline constexpr int packet_columns = 8;
/// Two NaNs in both f16 and bf16. A conversion from f32 gives 0x7FFF for every NaN.
inline constexpr std::uint32_t empty_word = 0xFFFFFFFF;

/// The start of the memory that a rank shares with its peers. The two halves of its inbox follow.
struct alignas(256) Mailbox {
  std::uint64_t signatures[2][max_peer_ranks];  ///< By the parity of the epoch, and by sender.
  alignas(128) std::uint32_t failed;
  /// The epoch is the number of calls so far. A graph freezes kernel arguments, so each reducing block counts
  /// the calls here.
  std::uint32_t epochs[max_reducing_blocks];
};

/// A signature's low bits hold the epoch, which tells it from the older signature in the same place.
inline constexpr std::uint64_t signature_epoch_mask = 0xFFFF;

/// One call, as one rank sees it. With one slice, every rank gets and sums all of every part. Otherwise a
/// rank sums one slice of the columns, and sends that sum to the others in a second shot.
struct Exchange {
  int ranks = 0;  ///< 0 in a product that is not summed.
  int rank = 0;
  int slices = 0;
  int slice_columns = 0;  ///< A multiple of `tile_channels`.
  int slice_packets = 0;
  int half_packets = 0;
  std::uint64_t signature = 0;
  std::array<Mailbox*, max_peer_ranks> mailboxes = {};

  [[nodiscard]] constexpr Mailbox& own() const { return *mailboxes[rank]; }
  [[nodiscard]] constexpr int rank_after(int other) const { return other + 1 == ranks ? 0 : other + 1; }
  [[nodiscard]] constexpr std::uint64_t signature_at(std::uint32_t epoch) const {
    return signature | (epoch & signature_epoch_mask);
  }
};

}  // namespace garfish::detail::gpu
