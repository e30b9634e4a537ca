#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "api/backends.hpp"
#include "core/sizes.hpp"
#include "garfish/linear.hpp"

namespace garfish::detail {

/// Packed copies of a layer, enough that none is still in a cache when its turn comes again.
class ColdCopies {
 public:
  /// On the device of the weights. Waits for them.
  ColdCopies(const Weights& weights, DType activation_dtype)
      : size_(LayerSpec::of(weights, activation_dtype).packed_size()),
        count_(std::min(ceil_div(rotated_bytes, size_), most_copies)),
        memory_(size_ * count_, weights.device()) {
    pack(weights, activation_dtype, (*this)[0], weights.device());
    const Backend& backend = backend_of(weights.device());
    for (std::int64_t index = 1; index < count(); ++index)
      backend.copy((*this)[index].data(), memory_.data(), size_, nullptr);
    backend.synchronize(nullptr);
  }

  [[nodiscard]] std::int64_t count() const { return static_cast<std::int64_t>(count_); }

  [[nodiscard]] std::span<std::byte> operator[](std::int64_t index) const {
    return memory_.bytes().subspan(static_cast<std::size_t>(index) % count_ * size_, size_);
  }

 private:
  static constexpr std::size_t rotated_bytes = std::size_t{256} << 20;
  static constexpr std::size_t most_copies = 2048;  // Keeps the graph of a tiny layer a sensible length.

  std::size_t size_;
  std::size_t count_;
  Buffer memory_;
};

}  // namespace garfish::detail
