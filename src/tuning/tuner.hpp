#pragma once

#include "garfish/tuning.hpp"
#include "tuning/choices.hpp"
#include "tuning/operation.hpp"
#include "tuning/store.hpp"

namespace garfish::detail {

/// The usual `Operation::clock`. Tests pass their own.
double steady_seconds();

/// Holds a contest for each range that the store lacks, and records the winners there.
TuningReport tune_operation(const Operation& operation, const TuningKey& key, TuningStore& store,
                            const TuneOptions& options);

}  // namespace garfish::detail
