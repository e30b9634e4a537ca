#include "garfish/router.hpp"

#include <cmath>

#include "core/errors.hpp"
#include "devices/backends.hpp"
#include "layer/operands.hpp"

namespace garfish {

void choose_experts(const ConstMatrix& logits, const Matrix& ids, const Matrix& weights,
                    const RouterOptions& options, Stream stream) {
  using detail::require;
  detail::check_router_operands(logits, ids, weights, options.choice_bias);
  require(options.scoring == Scoring::softmax || options.scoring == Scoring::sigmoid, "unknown scoring ",
          static_cast<int>(options.scoring));
  require(std::isfinite(options.scale), "a router's scale must be finite");
  if (logits.rows == 0) return;
  const detail::Dispatcher& dispatcher = detail::backend_of(logits.device).dispatcher();
  dispatcher.prepare();
  dispatcher.choose({logits, ids, weights, options}, stream);
}

}  // namespace garfish
