#pragma once

#include <cstdint>

#include "cuda/all_reduce/exchange.hpp"

namespace garfish::detail::gpu {

/// Reads what another multiprocessor or GPU may be writing.
template <class Word>
__device__ __forceinline__ Word load_fresh(const Word& word) {
  return static_cast<const volatile Word&>(word);
}

/// An inbox has a bin for each rank's part, and after those a bin for each rank's summed slice. The epoch's
/// parity selects the half.
__device__ __forceinline__ Packet* inbox_bin(const Exchange& exchange, int receiver, std::uint32_t epoch,
                                             int bin) {
  return reinterpret_cast<Packet*>(exchange.mailboxes[receiver] + 1) +
         (epoch % 2 * exchange.half_packets + bin * exchange.slice_packets);
}

/// Tells every rank which call this one is making. `sender` is the calling thread's index, and thread r
/// writes to rank r.
__device__ __forceinline__ void send_signature(const Exchange& exchange, std::uint32_t epoch, int sender) {
  if (sender >= exchange.ranks) return;
  volatile std::uint64_t& place = exchange.mailboxes[sender]->signatures[epoch % 2][exchange.rank];
  place = exchange.signature_at(epoch);
}

}  // namespace garfish::detail::gpu
