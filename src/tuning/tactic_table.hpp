#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include "backend/executor.hpp"

namespace garfish::detail {

/// Bytes that a call with an executor needs. Never less for more tokens.
using WorkspaceSize = std::function<std::size_t(const Executor& executor, std::int64_t tokens)>;

/// A layer's executors, and the choice among them for each range of token counts. At first the cost model
/// makes every choice.
class TacticTable {
 public:
  explicit TacticTable(Executors executors);

  /// Adds an executor, without choosing it for any range. Null stays null.
  const Executor* adopt(std::unique_ptr<const Executor> executor);
  /// Chooses one of the table's executors for these token counts.
  void prefer(std::int64_t first_tokens, std::int64_t last_tokens, const Executor& executor);

  [[nodiscard]] const Executor& choice(std::int64_t tokens) const;
  /// All executors: the choice, then the others by their estimates.
  [[nodiscard]] std::vector<const Executor*> ranked(std::int64_t tokens) const;
  /// Null if none has this name.
  [[nodiscard]] const Executor* find(std::string_view name) const;
  /// Throws if none has this name.
  [[nodiscard]] const Executor& at(std::string_view name) const;
  /// The most that the choice for any count up to `max_tokens` needs.
  [[nodiscard]] std::size_t workspace_size(std::int64_t max_tokens, const WorkspaceSize& size_of) const;

 private:
  struct Range {
    std::int64_t last_tokens;
    const Executor* executor;
  };

  struct Estimate {
    double us;
    const Executor* executor;
  };

  [[nodiscard]] std::vector<Estimate> estimates(std::int64_t tokens) const;
  /// The executor with the least estimate. `earlier` holds estimates for fewer tokens, and only those that
  /// might win are computed again.
  static const Executor* cheapest(std::vector<Estimate>& earlier, std::int64_t tokens);

  Executors executors_;
  std::vector<Range> ranges_;  ///< Ascending; the last has no end.
};

}  // namespace garfish::detail
