#include "tuning/tactic_table.hpp"

#include <algorithm>
#include <bit>
#include <limits>
#include <utility>

namespace garfish::detail {
namespace {

constexpr std::int64_t last_modelled_tokens = 16384;

/// Ranges double up to 8 tokens, and then widen from 8 so that each ends on a tile edge, 8 to a doubling.
std::int64_t next_range_end(std::int64_t end) {
  if (end < 8) return 2 * end;
  return end + std::max<std::int64_t>(
                   8, static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(end)) / 8));
}

}  // namespace

TacticTable::TacticTable(std::vector<std::unique_ptr<const Executor>> executors)
    : executors_(std::move(executors)) {
  for (std::int64_t end = 1; end <= last_modelled_tokens; end = next_range_end(end)) {
    const auto estimate = [end](const auto& executor) { return executor->estimated_us(end); };
    const Executor* best = std::ranges::min_element(executors_, {}, estimate)->get();
    if (ranges_.empty() || ranges_.back().executor != best) ranges_.push_back({end, best});
    ranges_.back().last_tokens = end;
  }
  ranges_.back().last_tokens = std::numeric_limits<std::int64_t>::max();
}

const Executor& TacticTable::choice(std::int64_t tokens) const {
  return *std::ranges::lower_bound(ranges_, tokens, {}, &Range::last_tokens)->executor;
}

std::vector<const Executor*> TacticTable::ranked(std::int64_t tokens) const {
  std::vector<const Executor*> result;
  result.reserve(executors_.size());
  for (const auto& executor : executors_) result.push_back(executor.get());
  const Executor* chosen = &choice(tokens);
  std::ranges::stable_sort(result, {}, [&](const Executor* executor) {
    return std::pair(executor != chosen, executor->estimated_us(std::max<std::int64_t>(tokens, 1)));
  });
  return result;
}

std::size_t TacticTable::workspace_size(std::int64_t max_tokens) const {
  std::size_t size = 0;
  for (const Range& range : ranges_) {
    size = std::max(size, range.executor->workspace_size(std::min(range.last_tokens, max_tokens)));
    if (range.last_tokens >= max_tokens) break;
  }
  return size;
}

}  // namespace garfish::detail
