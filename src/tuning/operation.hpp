#pragma once

#include <cstdint>
#include <functional>

#include "backend/executor.hpp"
#include "tuning/tactic_table.hpp"

namespace garfish::detail {

/// Microseconds for a call. Throws if the executor cannot run, or its output is wrong.
using Stopwatch = std::function<double(const Executor&)>;

/// What the tuner needs of whatever it tunes.
struct Operation {
  const TacticTable& untuned;
  /// An executor of the table that a tuned layer must not be slower than, whatever the cost model says. May
  /// be null.
  const Executor* baseline = nullptr;
  /// Whether a cached tactic can still run this many tokens.
  std::function<bool(std::int64_t tokens, const std::string& tactic)> can_run;
  /// Does what every stopwatch needs. It is called once, before the clock starts, unless nothing is timed.
  std::function<void()> prepare;
  /// Enters tactics beyond the table's.
  std::function<void(std::int64_t tokens, Contest&)> search;
  /// Prepares operands, and the reference to check outputs by.
  std::function<Stopwatch(std::int64_t tokens)> stopwatch;
  /// Seconds from any fixed time.
  std::function<double()> clock;
  /// For the report.
  WorkspaceSize workspace_size;
};

}  // namespace garfish::detail
