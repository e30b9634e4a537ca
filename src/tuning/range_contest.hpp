#pragma once

#include <cstdint>

#include "garfish/tuning.hpp"
#include "tuning/operation.hpp"

namespace garfish::detail {

/// Finds the fastest tactic for the token counts from `first` to `last`, in about `seconds`. Throws if every
/// candidate fails.
TunedRange hold_contest(const Operation& operation, std::int64_t first, std::int64_t last, double seconds);

}  // namespace garfish::detail
