#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace garfish::detail {

/// Finds the keys that a text starts with, in time that hardly grows with the number of keys.
class PrefixIndex {
 public:
  /// In a key, this stands for any character.
  static constexpr char wildcard = '\0';
  using Entry = std::pair<std::string, std::size_t>;

  PrefixIndex() = default;
  explicit PrefixIndex(std::vector<Entry> entries);

  /// Appends the numbers of those keys.
  void find(std::string_view text, std::vector<std::size_t>& found) const;

 private:
  std::vector<Entry> entries_;  ///< Sorted.
};

}  // namespace garfish::detail
