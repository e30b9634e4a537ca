#pragma once

#include <cstdint>
#include <string>

#include "garfish/matrix.hpp"

namespace garfish::detail {

inline constexpr std::int64_t max_summed_tokens = std::int64_t{1} << 20;

/// All that ranks must agree on in a call with this result. The low 16 bits are left for the epoch.
std::uint64_t signature_of(const ConstMatrix& y, bool in_two_shots);

std::string describe_disagreement(std::uint64_t own, int other_rank, std::uint64_t other);

}  // namespace garfish::detail
