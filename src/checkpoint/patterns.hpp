#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/prefix_index.hpp"

namespace garfish::detail {

inline constexpr std::string_view regex_marker = "re:";
inline constexpr std::size_t max_pattern_length = 8192;

struct Pattern {
  enum class Syntax : std::uint8_t {
    regex,          ///< PCRE2's, which covers Python's. It has to fit the start of a name.
    glob,           ///< The shell's, for the whole name.
    glob_of_parts,  ///< The shell's, for one or more whole parts of a dotted name.
  };

  std::string text;
  Syntax syntax = Syntax::regex;

  /// As `QuantizeModelOptions` has them.
  static Pattern of_user(const std::string& text);
};

/// A list of patterns, which may come from any file. Whatever they are, the memory that they take and the
/// time of all searches together are bounded: past that they are refused. One thread at a time may search.
class PatternList {
 public:
  PatternList() = default;
  explicit PatternList(const std::vector<Pattern>& patterns);

  /// The places in the list of those that match, in ascending order.
  [[nodiscard]] std::vector<std::size_t> matching(const std::string& name) const;
  /// The same for those that match any of these names.
  [[nodiscard]] std::vector<std::size_t> matching_any(const std::vector<std::string>& names) const;
  [[nodiscard]] bool any_matches(const std::string& name) const { return !matching(name).empty(); }

 private:
  std::vector<std::function<bool(const std::string& name)>> matchers_;
  // A config may have a pattern for each layer. These find the few that are worth trying on a name.
  PrefixIndex by_start_;
  PrefixIndex by_inner_text_;
  mutable std::chrono::nanoseconds time_spent_{};  ///< Beyond what each name is allowed.
};

}  // namespace garfish::detail
