#include "garfish/expert_weights.hpp"

#include <memory>
#include <utility>

#include "core/errors.hpp"
#include "garfish/shard.hpp"
#include "weights/mixture.hpp"

namespace garfish {
namespace {

using detail::require;

ExpertWeights whole_experts(const ExpertWeights& weights, int rank, int ranks) {
  const Mixture& whole = weights.mixture;
  require(ranks <= whole.experts, "cannot share ", whole.experts, " experts among ", ranks, " ranks");
  const std::int32_t begin = whole.experts * rank / ranks;
  Mixture part = whole;
  part.experts = whole.experts * (rank + 1) / ranks - begin;
  part.first_expert += begin;
  part.all_experts = detail::count_all_experts(whole);
  return {part, [read = weights.expert, part, begin](std::int32_t index) {
            detail::check_expert_index(part, index);
            return read(begin + index);
          }};
}

ExpertWeights parts_of_experts(const ExpertWeights& weights, int rank, int ranks) {
  return {weights.mixture, [read = weights.expert, rank, ranks](std::int32_t index) {
            const Expert whole = read(index);
            // Each expert's part would have groups and padding of its own, and a layer's experts must be
            // alike.
            if (ranks > 1 && whole.down.input_order.data != nullptr) {
              detail::fail(ErrorCode::unsupported, "cannot cut experts whose down projections have an input ",
                           "order (act-order); divide them by expert instead");
            }
            return Expert{shard(whole.up, Axis::outputs, rank, ranks),
                          shard(whole.down, Axis::inputs, rank, ranks)};
          }};
}

}  // namespace

ExpertWeights ExpertWeights::of(std::vector<Expert> experts, const Mixture& mixture) {
  require(std::ssize(experts) <= max_experts, "there are ", experts.size(),
          " experts, but a layer holds at most ", max_experts);
  Mixture counted = mixture;
  counted.experts = static_cast<std::int32_t>(experts.size());
  detail::check_mixture(counted);
  return {counted, [counted, held = std::make_shared<const std::vector<Expert>>(std::move(experts))](
                       std::int32_t index) {
            detail::check_expert_index(counted, index);
            return (*held)[index];
          }};
}

ExpertWeights shard(const ExpertWeights& weights, ExpertAxis axis, int rank, int ranks) {
  detail::check_expert_weights(weights);
  require(axis == ExpertAxis::experts || axis == ExpertAxis::intermediate, "unknown axis ",
          static_cast<int>(axis));
  require(rank >= 0 && rank < ranks, "the rank is ", rank, " but there are ", ranks, " ranks");
  return axis == ExpertAxis::experts ? whole_experts(weights, rank, ranks)
                                     : parts_of_experts(weights, rank, ranks);
}

}  // namespace garfish
