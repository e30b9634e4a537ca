#pragma once

#include <cstdint>
#include <cuda/ptx>

#include "cuda/all_reduce/exchange.cuh"
#include "cuda/all_reduce/packets.cuh"
#include "cuda/all_reduce/reduction.hpp"

namespace garfish::detail::gpu {

/// Packets that a thread waits for at once. All eight would take too many registers.
inline constexpr int batch_packets = 4;

/// Does all of one thread's waiting for other ranks in a call. Every wait ends at the time-out, or soon after
/// any thread of this rank has failed.
class Receiver {
 public:
  __device__ __forceinline__ explicit Receiver(const Reduction& reduction)
      : reduction_(reduction),
        epoch_(load_fresh(reduction.exchange.own().epochs[blockIdx.x])),
        failed_(load_fresh(reduction.exchange.own().failed) != 0) {}

  [[nodiscard]] __device__ __forceinline__ std::uint32_t epoch() const { return epoch_; }
  [[nodiscard]] __device__ __forceinline__ bool failed() const { return failed_; }

  /// Every thread of the block calls this.
  __device__ __forceinline__ void share_failure() {
    failed_ = __syncthreads_or(static_cast<int>(failed_)) != 0;
  }

  __device__ __forceinline__ void check_signature(int sender) {
    const Exchange& exchange = reduction_.exchange;
    const std::uint64_t expected = exchange.signature_at(epoch_);
    for (Patience patience; !failed_; wait_on(patience, sender)) {
      const std::uint64_t signature = load_fresh(exchange.own().signatures[epoch_ % 2][sender]);
      if (((signature ^ expected) & signature_epoch_mask) != 0) continue;
      if (signature != expected) fail(FaultKind::disagreement, sender, signature);
      return;
    }
  }

  /// Waits for one packet from each of some consecutive senders, and resets its place to empty. Bit i of
  /// `wanted` selects the sender `first_sender + i`. `bins` points at the packet's place in rank 0's bin.
  __device__ __forceinline__ void take(Packet (&packets)[batch_packets], Packet* bins, int first_sender,
                                       unsigned wanted) {
    const int stride = reduction_.exchange.slice_packets;
    Packet* place = bins + first_sender * stride;
    for (Patience patience; !failed_; wait_on(patience, first_sender + __ffs(static_cast<int>(wanted)) - 1)) {
#pragma unroll
      for (int index = 0; index < batch_packets; ++index, place += stride) {
        if ((wanted >> index & 1) != 0) packets[index] = poll(place);
      }
#pragma unroll
      for (int index = batch_packets - 1; index >= 0; --index) {
        place = forget_origin(place - stride);
        if ((wanted >> index & 1) == 0 || !has_arrived(packets[index])) continue;
        post(place, packet_of(empty_word));
        wanted ^= 1U << index;
      }
      if (wanted == 0) return;
    }
  }

 private:
  /// Keeps the compiler from holding each of a batch's addresses in registers of its own.
  static __device__ __forceinline__ Packet* forget_origin(Packet* address) {
    asm volatile("" : "+l"(address));
    return address;
  }

  struct Patience {
    unsigned polls = 0;
    std::uint32_t first_tick = 0;
  };

  __device__ __forceinline__ void wait_on(Patience& patience, int sender) {
    constexpr unsigned polls_between_checks = 64;
    if (++patience.polls % polls_between_checks != 0) return;
    const auto tick = static_cast<std::uint32_t>(::cuda::ptx::get_sreg_globaltimer() / tick_ns);
    if (patience.polls == polls_between_checks) patience.first_tick = tick;
    patience.polls = polls_between_checks;  // It must not wrap.
    failed_ = load_fresh(reduction_.exchange.own().failed) != 0;
    if (tick - patience.first_tick > reduction_.timeout_ticks) fail(FaultKind::time_out, sender, 0);
  }

  /// The first thread to fail tells the host.
  __device__ __forceinline__ void fail(FaultKind kind, int sender, std::uint64_t signature) {
    failed_ = true;
    if (atomicExch(&reduction_.exchange.own().failed, 1) != 0) return;
    volatile Fault& fault = *reduction_.fault;
    fault.rank = sender;
    fault.own_signature = reduction_.exchange.signature;
    fault.other_signature = signature;
    __threadfence_system();  // The host reads the rest once it sees a kind.
    fault.kind = kind;
  }

  const Reduction& reduction_;
  std::uint32_t epoch_;
  bool failed_;
};

}  // namespace garfish::detail::gpu
