#pragma once

#include <compare>
#include <cstdint>
#include <map>
#include <string>

// What the tuner finds, and the cache keeps.

namespace garfish::detail {

/// The winner of a range of token counts, as `TunedRange` describes it.
struct Choice {
  std::int64_t first_tokens = 0;
  std::string tactic;
  std::int64_t ns = 0;
  std::int64_t untuned_ns = 0;  ///< 0 if the cost model's choice failed.

  friend bool operator==(const Choice&, const Choice&) = default;
};

/// By the last token count of their range.
using Choices = std::map<std::int64_t, Choice>;

/// Between them, its two parts name everything that can change which tactic is fastest.
struct TuningKey {
  std::string problem;      ///< The operation, its shape, types and options.
  std::string environment;  ///< The hardware, and the versions of kernels and libraries.

  friend auto operator<=>(const TuningKey&, const TuningKey&) = default;
};

using CacheEntries = std::map<TuningKey, Choices>;

}  // namespace garfish::detail
