#include "layer/tuned_table.hpp"

#include <algorithm>
#include <utility>

#include "core/errors.hpp"
#include "tuning/ranges.hpp"
#include "tuning/store.hpp"

namespace garfish::detail {
namespace {

/// Tuning for dependent launch is also a better guide to plain calls than the cost model is.
Choices find_choices(const Tactics& tactics, LinearOptions options, const TunedTable::Describe& describe) {
  const auto find = [&] {
    return TuningStore::of(options.cache).find(describe(options), [&] {
      return tactics.tuning_environment();
    });
  };
  Choices choices = find();
  if (!options.dependent_launch) {
    options.dependent_launch = true;
    choices.merge(find());
  }
  return choices;
}

}  // namespace

TunedTable::TunedTable(TacticTable untuned, const Tactics& tactics, const LinearOptions& options,
                       const Describe& describe, const Restore& restore)
    : TacticTable(std::move(untuned)) {
  std::string unusable;
  for (const auto& [last, cached] : find_choices(tactics, options, describe)) {
    const Executor* executor = find(cached.tactic);
    if (executor == nullptr && restore) executor = adopt(restore(last, cached.tactic));
    if (executor != nullptr) {
      prefer(cached.first_tokens, last, *executor);
      tuned_ranges_.push_back(last);
    } else {
      unusable = cached.tactic;
    }
  }
  if (!unusable.empty())
    warn(concat("ignoring the cached tactic ", detail::quoted(unusable), ", which cannot run ",
                describe(options)));
}

bool TunedTable::is_tuned(std::int64_t tokens) const {
  return std::ranges::binary_search(tuned_ranges_, tuned_range_end(tokens));
}

std::string describe_options(const LinearOptions& options) {
  return concat(options.dependent_launch ? "" : ", plain", options.portable ? ", portable" : "",
                options.batch_invariant ? ", batch-invariant" : "");
}

}  // namespace garfish::detail
