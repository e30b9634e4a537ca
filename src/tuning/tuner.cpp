#include "tuning/tuner.hpp"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <numeric>

#include "core/errors.hpp"
#include "tuning/range_contest.hpp"
#include "tuning/ranges.hpp"

namespace garfish::detail {
namespace {

struct TokenRange {
  std::int64_t first;
  std::int64_t last;
};

/// Ascending.
std::vector<TokenRange> ranges_to_tune(const TuneOptions& options) {
  const auto check = [](std::int64_t tokens) {
    require(tokens >= 1 && tokens <= max_tuned_tokens, "cannot tune for ", tokens,
            " rows; that must be from 1 to ", max_tuned_tokens);
  };
  const std::vector<std::int64_t>& listed = options.tokens;
  std::ranges::for_each(listed, check);
  const std::int64_t most = listed.empty() ? options.max_tokens : std::ranges::max(listed);
  check(most);
  std::vector<TokenRange> ranges;
  for (std::int64_t first = 1; first <= most; first = tuned_range_end(first) + 1) {
    const std::int64_t last = tuned_range_end(first);
    if (listed.empty() || std::ranges::find(listed, last, tuned_range_end) != listed.end())
      ranges.push_back({first, last});
  }
  return ranges;
}

std::int64_t nanoseconds(double us) {
  return std::max<std::int64_t>(std::llround(1000 * us), 1);
}

Choice choice_of(const TunedRange& range) {
  return {range.first_tokens, range.tactic, nanoseconds(range.us),
          range.untuned_us ? nanoseconds(*range.untuned_us) : 0};
}

TunedRange range_of(std::int64_t last, const Choice& choice) {
  const double untuned_us = static_cast<double>(choice.untuned_ns) / 1000;
  return {.first_tokens = choice.first_tokens,
          .last_tokens = last,
          .tactic = choice.tactic,
          .us = static_cast<double>(choice.ns) / 1000,
          .untuned_us = untuned_us > 0 ? std::optional(untuned_us) : std::nullopt,
          .candidates = {}};
}

/// Calls `finish` for each range that the budget reaches. Time that one leaves over goes to those after it.
void hold_contests(const Operation& operation, const std::vector<TokenRange>& ranges,
                   const TuneOptions& options, const std::function<void(TunedRange)>& finish) {
  constexpr int calls_in_shortest_contest = 20;
  const auto call_us = [&](const TokenRange& range) {
    return operation.untuned.choice(range.last).estimated_us(range.last);
  };
  // Long calls need more time for each candidate, but have fewer that are close.
  const auto add_weight = [&](double sum, const TokenRange& range) {
    return sum + std::sqrt(call_us(range));
  };
  const auto fits = [&](const TokenRange& range, double seconds) {
    return calls_in_shortest_contest * call_us(range) * 1e-6 < seconds;
  };
  if (ranges.empty() || !fits(ranges.front(), options.budget_seconds)) return;
  operation.prepare();
  const double deadline = operation.clock() + options.budget_seconds;
  for (auto range = ranges.begin(); range != ranges.end(); ++range) {
    const double left = deadline - operation.clock();
    if (!fits(*range, left)) return;
    if (options.progress) options.progress(range->last, range - ranges.begin(), ranges.size());
    const double share = add_weight(0, *range) / std::accumulate(range, ranges.end(), 0.0, add_weight);
    finish(hold_contest(operation, range->first, range->last, share * left));
  }
}

}  // namespace

double steady_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

TuningReport tune_operation(const Operation& operation, const TuningKey& key, TuningStore& store,
                            const TuneOptions& options) {
  const std::vector<TokenRange> ranges = ranges_to_tune(options);
  require(std::isfinite(options.budget_seconds) && options.budget_seconds >= 0,
          "the tuning budget must be a finite number of seconds, 0 or more");
  const Choices known = options.retune ? Choices() : store.find(key.problem, [&] { return key.environment; });
  TuningReport report;
  std::vector<TokenRange> wanted;
  for (const auto [first, last] : ranges) {
    if (known.contains(last) && operation.can_run(last, known.at(last).tactic)) {
      report.ranges.push_back(range_of(last, known.at(last)));
    } else {
      wanted.push_back({first, last});
    }
  }

  Choices found;
  try {
    hold_contests(operation, wanted, options, [&](TunedRange range) {
      found[range.last_tokens] = choice_of(range);
      report.ranges.push_back(std::move(range));
    });
  } catch (...) {
    store.record(key, found);
    throw;
  }
  report.saved = store.record(key, found);
  std::ranges::sort(report.ranges, {}, &TunedRange::last_tokens);
  report.complete = found.size() == wanted.size();
  return report;
}

}  // namespace garfish::detail
