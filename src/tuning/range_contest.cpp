#include "tuning/range_contest.hpp"

#include <algorithm>
#include <array>
#include <deque>
#include <limits>
#include <set>
#include <span>

#include "core/errors.hpp"

namespace garfish::detail {
namespace {

/// After `ranked_share` of its time, a contest stops timing the table's tactics. After `open_share` it stops
/// timing those that a search finds.
constexpr double ranked_share = 0.4;
constexpr double open_share = 0.7;
/// The cost model has not been seen to be wrong by more than this.
constexpr double hopeless_ratio = 2;
constexpr double close_ratio = 1.05;
constexpr std::size_t most_finalists = 4;
/// Times that differ by less are the same.
constexpr double noise_ratio = 1.01;
constexpr double failed_us = std::numeric_limits<double>::infinity();

struct Entrant {
  const Executor* executor;
  std::string name;
  double us = failed_us;
  std::string failure = {};

  [[nodiscard]] bool has_failed() const { return !failure.empty(); }

  /// Infinite once it has failed.
  double time(const Stopwatch& stopwatch, std::int64_t tokens) {
    if (has_failed()) return failed_us;
    try {
      return stopwatch(*executor);
    } catch (const Error& error) {
      failure = error.what();
      warn(concat("the tuner skips '", name, "' at ", tokens, " rows: ", failure));
      return us = failed_us;
    }
  }
};

class RangeContest final : public Contest {
 public:
  RangeContest(const Operation& operation, std::int64_t tokens, double seconds)
      : operation_(operation),
        tokens_(tokens),
        start_(operation.clock()),
        seconds_(seconds),
        stopwatch_(operation.stopwatch(tokens)) {}

  [[nodiscard]] bool is_open() const override { return is_before(open_share); }

  std::optional<double> enter(std::unique_ptr<const Executor> executor) override {
    const Entrant& entrant = admit(*found_.emplace_back(std::move(executor)));
    return entrant.has_failed() ? std::nullopt : std::optional(entrant.us);
  }

  /// Times the table's tactics in the cost model's order. Even if time is up, it goes on until two have run,
  /// and it always times the baseline.
  void enter_ranked() {
    const std::vector<const Executor*> ranked = operation_.untuned.ranked(tokens_);
    const double hopeless_us = hopeless_ratio * ranked.front()->estimated_us(tokens_);
    int finishers = 0;
    for (const Executor* executor : ranked) {
      if (finishers >= 2 && (!is_before(ranked_share) || executor->estimated_us(tokens_) > hopeless_us))
        break;
      if (!admit(*executor).has_failed()) ++finishers;
    }
    if (operation_.baseline != nullptr) admit(*operation_.baseline);
  }

  /// The least of many noisy times is biased low, so the closest candidates are timed again. They take turns,
  /// since a GPU's clocks drift under load. The cost model's choice wins a tie.
  Entrant& hold_final() {
    Entrant& untuned = entrants_.front();
    for (;;) {
      std::vector<Entrant*> finalists = standings();
      if (finalists.front()->has_failed())
        fail(ErrorCode::device, "no tactic works for ", tokens_, " rows: ", untuned.failure);
      const double close_us = close_ratio * finalists.front()->us;
      finalists.resize(std::min(finalists.size(), most_finalists));
      std::erase_if(finalists,
                    [&](const Entrant* entrant) { return entrant == &untuned || entrant->us > close_us; });
      if (finalists.empty()) return untuned;
      finalists.push_back(&untuned);
      time_in_turns(finalists);
      // If one failed, a slower entrant may deserve its place.
      if (std::ranges::any_of(std::span(finalists).first(finalists.size() - 1), &Entrant::has_failed))
        continue;
      Entrant& fastest = *std::ranges::min(finalists, {}, &Entrant::us);
      return untuned.us <= noise_ratio * fastest.us ? untuned : fastest;
    }
  }

  [[nodiscard]] TunedRange report(const Entrant& winner, std::int64_t first_tokens) {
    const Entrant& untuned = entrants_.front();
    TunedRange range{.first_tokens = first_tokens,
                     .last_tokens = tokens_,
                     .tactic = winner.name,
                     .us = winner.us,
                     .untuned_us = untuned.has_failed() ? std::nullopt : std::optional(untuned.us),
                     .candidates = {}};
    for (const Entrant* entrant : standings()) {
      range.candidates.push_back({entrant->name, entrant->has_failed() ? 0 : entrant->us,
                                  operation_.workspace_size(*entrant->executor, tokens_), entrant->failure});
    }
    return range;
  }

 private:
  [[nodiscard]] bool is_before(double share) const { return operation_.clock() < start_ + share * seconds_; }

  const Entrant& admit(const Executor& executor) {
    const std::string name = executor.name();
    if (const auto known = std::ranges::find(entrants_, name, &Entrant::name); known != entrants_.end())
      return *known;
    Entrant& entrant = entrants_.emplace_back(Entrant{&executor, name});
    entrant.us = entrant.time(stopwatch_, tokens_);
    return entrant;
  }

  std::vector<Entrant*> standings() {
    std::vector<Entrant*> sorted;
    sorted.reserve(entrants_.size());
    for (Entrant& entrant : entrants_) sorted.push_back(&entrant);
    std::ranges::stable_sort(sorted, {}, &Entrant::us);
    return sorted;
  }

  void time_in_turns(const std::vector<Entrant*>& finalists) const {
    constexpr std::size_t rounds = 3;
    std::vector<std::array<double, rounds>> times(finalists.size());
    for (std::size_t round = 0; round < rounds; ++round) {
      for (std::size_t index = 0; index < finalists.size(); ++index)
        times[index][round] = finalists[index]->time(stopwatch_, tokens_);
    }
    for (std::size_t index = 0; index < finalists.size(); ++index) {
      std::ranges::sort(times[index]);
      if (!finalists[index]->has_failed()) finalists[index]->us = times[index][rounds / 2];
    }
  }

  const Operation& operation_;
  std::int64_t tokens_;
  double start_;
  double seconds_;
  Stopwatch stopwatch_;
  Executors found_;
  std::deque<Entrant> entrants_;  ///< The cost model's choice is the first.
};

/// A tactic that fits the end of a range can waste a tile or a wave of blocks at its start. So the winner is
/// used from the start of the range if it is correct there, and no slower than the cost model's choice and
/// the baseline. Otherwise it is used from the middle on the same terms, and otherwise only at the end.
/// Returns the first token count that uses it.
std::int64_t find_reach(const Operation& operation, const Entrant& winner, std::int64_t first,
                        std::int64_t last) {
  for (const std::int64_t tokens : {first, (first + last + 1) / 2}) {
    if (tokens == last) break;
    std::set<const Executor*> rivals{&operation.untuned.choice(tokens), operation.baseline};
    std::erase_if(rivals,
                  [&](const Executor* rival) { return rival == nullptr || rival == winner.executor; });
    if (rivals.empty()) return tokens;
    const Stopwatch stopwatch = operation.stopwatch(tokens);
    double rival_us = failed_us;
    for (const Executor* rival : rivals)
      rival_us = std::min(rival_us, Entrant{rival, rival->name()}.time(stopwatch, tokens));
    Entrant challenger = winner;
    if (challenger.time(stopwatch, tokens) < noise_ratio * rival_us) return tokens;
    if (challenger.has_failed()) break;
  }
  return last;
}

}  // namespace

TunedRange hold_contest(const Operation& operation, std::int64_t first, std::int64_t last, double seconds) {
  RangeContest contest(operation, last, seconds);
  contest.enter_ranked();
  operation.search(last, contest);
  const Entrant& winner = contest.hold_final();
  return contest.report(winner, find_reach(operation, winner, first, last));
}

}  // namespace garfish::detail
