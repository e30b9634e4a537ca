#pragma once

#include <cstdint>

#include "garfish/expert_weights.hpp"

namespace garfish::detail {

/// The number of experts that the router chooses among, over all ranks.
constexpr std::int32_t count_all_experts(const Mixture& mixture) {
  return mixture.all_experts > 0 ? mixture.all_experts : mixture.first_expert + mixture.experts;
}

// Each throws, naming what is wrong.
void check_mixture(const Mixture& mixture);
void check_expert_weights(const ExpertWeights& weights);
void check_expert_index(const Mixture& mixture, std::int32_t index);

}  // namespace garfish::detail
