#include "weights/mixture.hpp"

#include "core/errors.hpp"
#include "weights/view.hpp"

namespace garfish::detail {

void check_mixture(const Mixture& mixture) {
  constexpr std::int32_t most_ids = 1 << 24;
  require(mixture.experts >= 1 && mixture.experts <= max_experts, "a layer has ", mixture.experts,
          " experts, but must have from 1 to ", max_experts);
  require(mixture.top_k >= 1 && mixture.top_k <= max_top_k, "top_k is ", mixture.top_k,
          " but must be from 1 to ", max_top_k);
  require(mixture.first_expert >= 0 && mixture.first_expert <= most_ids, "first_expert is ",
          mixture.first_expert, " but must be from 0 to ", most_ids);
  const std::int32_t end = mixture.first_expert + mixture.experts;
  require(mixture.all_experts == 0 || mixture.all_experts >= end, "all_experts is ", mixture.all_experts,
          " but the layer holds ids up to ", end - 1);
  check_activation(mixture.activation);
}

void check_expert_weights(const ExpertWeights& weights) {
  check_mixture(weights.mixture);
  require(weights.expert != nullptr, "ExpertWeights::expert is empty");
}

void check_expert_index(const Mixture& mixture, std::int32_t index) {
  require(index >= 0 && index < mixture.experts, "there is no expert ", index, " among the layer's ",
          mixture.experts);
}

}  // namespace garfish::detail
