#pragma once

#include <cstdint>

#include "cuda/all_reduce/exchange.cuh"
#include "cuda/kernels/shared_memory.cuh"
#include "cuda/ptx/control.cuh"

// A product that is summed over ranks stores to their inboxes in place of y.

namespace garfish::detail::gpu {

inline constexpr int no_inbox_half = -1;

/// Every consumer warp calls this once the kernel before has finished. It is then waiting for the first
/// activations anyway, which hides the latency of these loads.
__device__ __forceinline__ void begin_push(const Exchange& exchange, const SharedMemory& shared) {
  if (exchange.ranks == 0) return;
  const std::uint32_t epoch = load_fresh(exchange.own().epochs[0]);
  // A rank that has failed no longer waits for the others, and would overwrite what they have yet to read.
  const bool failed = load_fresh(exchange.own().failed) != 0;
  shared.barriers().inbox_half = failed ? no_inbox_half : static_cast<int>(epoch % 2);
  if (blockIdx.x == 0 && !failed) send_signature(exchange, epoch, static_cast<int>(threadIdx.x));
}

/// Iterates over the inboxes that a tile is stored to. With two shots that is only the inbox of the rank that
/// sums the tile, and with one shot it is those of all ranks.
class Receivers {
 public:
  __device__ __forceinline__ Receivers(const Destination& y, const SharedMemory& shared, int channel)
      : exchange_(y.exchange), rank_(exchange_.rank) {
    if (exchange_.ranks == 0) return;
    half_ = shared.barriers().inbox_half;
    if (exchange_.slices == 1) {
      left_ = exchange_.ranks;
      advance();
    } else {
      rank_ = channel / exchange_.slice_columns;
      data_ = inbox() - rank_ * exchange_.slice_columns;
    }
  }

  [[nodiscard]] __device__ __forceinline__ bool exist() const { return half_ != no_inbox_half; }
  /// Where the first channel of the first token would go.
  [[nodiscard]] __device__ __forceinline__ std::uint16_t* data() const { return data_; }

  /// Each rank starts with the one after it, so that they do not all write to the same one at once.
  __device__ __forceinline__ bool advance() {
    if (left_ == 0) return false;
    --left_;
    rank_ = exchange_.rank_after(rank_);
    data_ = inbox();
    return true;
  }

 private:
  [[nodiscard]] __device__ __forceinline__ std::uint16_t* inbox() const {
    return reinterpret_cast<std::uint16_t*>(inbox_bin(exchange_, rank_, half_, exchange_.rank));
  }

  const Exchange& exchange_;
  std::uint16_t* data_ = nullptr;
  int rank_;
  int half_ = 0;
  int left_ = 0;
};

}  // namespace garfish::detail::gpu
