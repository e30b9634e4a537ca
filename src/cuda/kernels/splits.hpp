#pragma once

#include <algorithm>

namespace garfish::detail::gpu {

struct IndexRange {
  int begin;
  int count;
};

/// Cuts a count into parts whose sizes differ by at most one.
class EvenSplit {
 public:
  EvenSplit() = default;
  constexpr EvenSplit(int total, int parts) : size_(total / parts), larger_parts_(total % parts) {}

  constexpr IndexRange operator[](int part) const {
    return {part * size_ + std::min(part, larger_parts_), size_ + (part < larger_parts_ ? 1 : 0)};
  }
  [[nodiscard]] constexpr int largest() const { return (*this)[0].count; }

 private:
  int size_ = 0;
  int larger_parts_ = 0;
};

/// Cuts a count into `full_parts` parts of `full_size`, and the rest into even parts that are no larger.
class TaperedSplit {
 public:
  TaperedSplit() = default;
  constexpr TaperedSplit(int total, int even_parts, int full_parts = 0, int full_size = 0)
      : full_parts_(full_parts), full_size_(full_size), rest_(total - full_parts * full_size, even_parts) {}

  constexpr IndexRange operator[](int part) const {
    if (part < full_parts_) return {part * full_size_, full_size_};
    const IndexRange range = rest_[part - full_parts_];
    return {full_parts_ * full_size_ + range.begin, range.count};
  }
  [[nodiscard]] constexpr int largest() const { return (*this)[0].count; }
  [[nodiscard]] constexpr bool tapers() const { return full_parts_ > 0; }
  /// What follows the full parts.
  [[nodiscard]] constexpr const EvenSplit& rest() const { return rest_; }

 private:
  int full_parts_ = 0;
  int full_size_ = 0;
  EvenSplit rest_;
};

}  // namespace garfish::detail::gpu
