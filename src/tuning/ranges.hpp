#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "core/sizes.hpp"

// Token counts share a tactic in ranges. These double up to 8 tokens, and from there end on tile edges.

namespace garfish::detail {

inline constexpr std::int64_t max_tuned_tokens = 65536;

/// The end of the range that holds `tokens`, where each doubling has up to `steps` ranges.
constexpr std::int64_t range_end(std::int64_t tokens, int steps) {
  const auto next_power = static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(tokens)));
  return next_power <= 8 ? next_power : round_up(tokens, std::max<std::int64_t>(next_power / 2 / steps, 8));
}

/// Estimates are cheap, so the cost model chooses in fine steps. They are finest up to 1024 tokens, where a
/// few more tokens can call for another width of tile.
constexpr std::int64_t modelled_range_end(std::int64_t tokens) {
  return range_end(tokens, tokens <= 1024 ? 32 : 8);
}

/// Timing is expensive, so the tuner's steps are coarse, except where tiles of many widths compete.
constexpr std::int64_t tuned_range_end(std::int64_t tokens) {
  return range_end(tokens, tokens > 128 && tokens <= 512 ? 4 : 2);
}

}  // namespace garfish::detail
