#pragma once

#include <array>
#include <cstdint>

#include "garfish/expert_weights.hpp"

namespace garfish::detail {

/// A number of experts that each get about `rows` rows.
struct LoadedExperts {
  double experts;
  int rows;
};

/// What cost models assume of a call's routing, which the host never sees. Experts with no rows are left out.
std::array<LoadedExperts, 6> expected_load(const Mixture& mixture, std::int64_t tokens);

}  // namespace garfish::detail
