#pragma once

#include "backend/executor.hpp"

namespace garfish::detail {

/// Keeps the executors of one summation order: that which the cost model likes best over all batch sizes.
/// Timing has no say, so that results do not depend on a cache. Empty if none has a fixed order.
Executors keep_one_summation_order(Executors executors);

}  // namespace garfish::detail
