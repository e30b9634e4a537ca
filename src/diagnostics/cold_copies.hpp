#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>

#include "core/sizes.hpp"
#include "devices/backends.hpp"
#include "garfish/linear.hpp"

namespace garfish::detail {

/// Packed copies of a layer, so that a timed series of calls reads its weights from memory.
///
/// Several times the size of L2 is not enough. Hopper's kernels stream weights without evicting anything
/// else, and what they prefetch stays: an H100 keeps up to 30 MB of it, however much passes in between. So
/// each call gets a copy of its own, and the series can gain those bytes only once.
class ColdCopies {
 public:
  /// On the device of the weights. Waits for them.
  ColdCopies(const Weights& weights, DType activation_dtype, std::int64_t calls = 1)
      : ColdCopies(
            LayerSpec::of(weights, activation_dtype).packed_size(), weights.device(), calls,
            [&](std::span<std::byte> packed) { pack(weights, activation_dtype, packed, weights.device()); }) {
  }

  /// Copies of the `size` bytes that `fill` writes.
  ColdCopies(std::size_t size, Device device, std::int64_t calls,
             const std::function<void(std::span<std::byte>)>& fill)
      : size_(size),
        count_(std::clamp(calls, fewest(), copies_in(most_bytes))),
        memory_(size_ * count_, device) {
    fill((*this)[0]);
    const Backend& backend = backend_of(device);
    for (std::int64_t done = 1; done < count_; done *= 2)
      backend.memory().copy((*this)[done].data(), memory_.data(), size_ * std::min(done, count_ - done),
                            nullptr);
    backend.memory().synchronize(nullptr);
  }

  [[nodiscard]] std::int64_t count() const { return count_; }
  /// The number of copies that is enough if the calls do evict what they have read.
  [[nodiscard]] std::int64_t fewest() const { return copies_in(least_bytes); }

  [[nodiscard]] std::span<std::byte> operator[](std::int64_t index) const {
    return memory_.bytes().subspan(index % count_ * size_, size_);
  }

 private:
  static constexpr std::size_t least_bytes = std::size_t{256} << 20;
  static constexpr std::size_t most_bytes = std::size_t{4} << 30;

  [[nodiscard]] std::int64_t copies_in(std::size_t bytes) const {
    constexpr std::size_t most_copies = 2048;  // Keeps the graph of a tiny layer a sensible length.
    return static_cast<std::int64_t>(std::min(ceil_div(bytes, size_), most_copies));
  }

  std::size_t size_;
  std::int64_t count_;
  Buffer memory_;
};

}  // namespace garfish::detail
