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
    const Executor* best = std::ranges::min(estimates(end), {}, &Estimate::us).executor;
    if (ranges_.empty() || ranges_.back().executor != best) ranges_.push_back({end, best});
    ranges_.back().last_tokens = end;
  }
  ranges_.back().last_tokens = std::numeric_limits<std::int64_t>::max();
}

const Executor& TacticTable::choice(std::int64_t tokens) const {
  return *std::ranges::lower_bound(ranges_, tokens, {}, &Range::last_tokens)->executor;
}

std::vector<TacticTable::Estimate> TacticTable::estimates(std::int64_t tokens) const {
  std::vector<Estimate> result;
  result.reserve(executors_.size());
  for (const auto& executor : executors_) result.push_back({executor->estimated_us(tokens), executor.get()});
  return result;
}

std::vector<const Executor*> TacticTable::ranked(std::int64_t tokens) const {
  std::vector<Estimate> sorted = estimates(std::max<std::int64_t>(tokens, 1));
  std::ranges::stable_sort(sorted, {}, &Estimate::us);
  std::vector<const Executor*> result{&choice(tokens)};
  for (const Estimate& estimate : sorted) {
    if (estimate.executor != result.front()) result.push_back(estimate.executor);
  }
  return result;
}

const Executor* TacticTable::find(std::string_view name) const {
  const auto found = std::ranges::find(executors_, name, &Executor::name);
  return found != executors_.end() ? found->get() : nullptr;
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
