#pragma once

#include <cstdint>

#include "cuda/all_reduce/exchange.hpp"
#include "garfish/matrix.hpp"

namespace garfish::detail::gpu {

enum class FaultKind : std::uint32_t { none, time_out, disagreement };

/// Why a rank failed, in host memory. `kind` is written last.
struct Fault {
  FaultKind kind;
  int rank;
  std::uint64_t own_signature;
  std::uint64_t other_signature;
};

/// The memory for multicast, where NVSwitch sums the parts and one store sends a sum to all ranks.
struct MulticastBins {
  const Packet* parts = nullptr;  ///< The multicast address of rows that are as wide as all slices.
  Packet* sums = nullptr;         ///< The multicast address of two halves, with a bin for each rank.
  Packet* own_sums = nullptr;     ///< This rank's own copy of `sums`.
  int half_packets = 0;
};

/// About a millisecond, so that a time fits in one register.
inline constexpr std::uint64_t tick_ns = 1 << 20;

struct Reduction {
  Exchange exchange;
  /// This rank's part. It is absent if the kernel before pushes it, or leaves it in `multicast.parts`.
  ConstMatrix x = {};
  Matrix y;
  MulticastBins multicast = {};
  std::uint32_t timeout_ticks = 0;
  Fault* fault = nullptr;
  /// A counter that is 0 between calls. With it, blocks that start early can take more than their share.
  std::uint32_t* tickets = nullptr;
  /// False where other ranks share the multiprocessors, since the next kernel would occupy them while it
  /// waits.
  bool releases_next_kernel = true;
};

void load_reduction();

/// `blocks` is the same in every call, and no more than fit on the GPU at once.
void launch_reduction(Reduction reduction, int blocks, bool dependent, Stream stream);

}  // namespace garfish::detail::gpu
