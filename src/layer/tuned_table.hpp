#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "backend/tactics.hpp"
#include "tuning/tactic_table.hpp"

namespace garfish::detail {

/// A layer's tactics, with the tuning cache's choices wherever it has any.
class TunedTable : public TacticTable {
 public:
  /// Gives the `TuningKey::problem` of the layer with such options.
  using Describe = std::function<std::string(const LinearOptions& options)>;
  /// Makes a cached tactic that the table lacks, or gives null.
  using Restore =
      std::function<std::unique_ptr<const Executor>(std::int64_t tokens, const std::string& tactic)>;

  TunedTable(TacticTable untuned, const Tactics& tactics, const LinearOptions& options,
             const Describe& describe, const Restore& restore = {});

  [[nodiscard]] bool is_tuned(std::int64_t tokens) const;

 private:
  std::vector<std::int64_t> tuned_ranges_;  ///< Their ends, ascending.
};

/// The end of every `TuningKey::problem`.
std::string describe_options(const LinearOptions& options);

}  // namespace garfish::detail
