#include "core/parallel.hpp"

namespace garfish::detail {

void run_in_parallel(std::int64_t count, std::int64_t /*grain*/, RangeFunction function,
                     const void* context) {
  if (count > 0) function(context, 0, count);
}

}  // namespace garfish::detail
