#include "tuning/tactic_table.hpp"

#include <algorithm>
#include <limits>
#include <utility>

#include "core/errors.hpp"
#include "tuning/ranges.hpp"

namespace garfish::detail {

TacticTable::TacticTable(Executors executors) : executors_(std::move(executors)) {
  constexpr std::int64_t last_modelled_tokens = 16384;
  std::vector<Estimate> latest = estimates(1);
  for (std::int64_t end = 1; end <= last_modelled_tokens; end = modelled_range_end(end + 1)) {
    const Executor* best = cheapest(latest, end);
    if (ranges_.empty() || ranges_.back().executor != best) ranges_.push_back({end, best});
    ranges_.back().last_tokens = end;
  }
  ranges_.back().last_tokens = std::numeric_limits<std::int64_t>::max();
}

const Executor* TacticTable::adopt(std::unique_ptr<const Executor> executor) {
  return executor ? executors_.emplace_back(std::move(executor)).get() : nullptr;
}

void TacticTable::prefer(std::int64_t first_tokens, std::int64_t last_tokens, const Executor& executor) {
  if (first_tokens > 1) ranges_.push_back({first_tokens - 1, &choice(first_tokens - 1)});
  std::erase_if(ranges_, [&](const Range& range) {
    return range.last_tokens >= first_tokens && range.last_tokens <= last_tokens;
  });
  ranges_.push_back({last_tokens, &executor});
  std::ranges::sort(ranges_, {}, &Range::last_tokens);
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

/// More tokens hardly ever take less time, so an executor's old estimate stands until the best estimate has
/// grown to nearly that.
const Executor* TacticTable::cheapest(std::vector<Estimate>& earlier, std::int64_t tokens) {
  constexpr double most_fall = 1.25;  // cuBLASLt is that much slower on a ragged tile than on a full one.
  double least_us = std::ranges::min(earlier, {}, &Estimate::us).executor->estimated_us(tokens);
  for (Estimate& estimate : earlier) {
    if (estimate.us > most_fall * least_us) continue;
    estimate.us = estimate.executor->estimated_us(tokens);
    least_us = std::min(least_us, estimate.us);
  }
  return std::ranges::min(earlier, {}, &Estimate::us).executor;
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

const Executor& TacticTable::at(std::string_view name) const {
  const Executor* executor = find(name);
  require(executor != nullptr, "this layer has no tactic '", name, "'");
  return *executor;
}

std::size_t TacticTable::workspace_size(std::int64_t max_tokens, const WorkspaceSize& size_of) const {
  std::size_t size = 0;
  for (const Range& range : ranges_) {
    size = std::max(size, size_of(*range.executor, std::min(range.last_tokens, max_tokens)));
    if (range.last_tokens >= max_tokens) break;
  }
  return size;
}

}  // namespace garfish::detail
