#include "backend/expected_load.hpp"

#include <algorithm>
#include <cmath>

#include "weights/mixture.hpp"

namespace garfish::detail {

std::array<LoadedExperts, 6> expected_load(const Mixture& mixture, std::int64_t tokens) {
  // Real routers have favourites, and a tactic that only suits even routing would be slow for them.
  constexpr double favourites = 0.1;
  constexpr double favour = 2;
  const auto rows = static_cast<double>(tokens);
  std::array<LoadedExperts, 6> load{};
  auto* next = load.begin();
  for (const auto& [share, popularity] :
       {std::pair(favourites, favour),
        std::pair(1 - favourites, (1 - favourites * favour) / (1 - favourites))}) {
    // Each token picks an expert by chance, so its rows are binomial. Three counts around the mean
    // approximate that distribution, leaving out 0.
    const double chance = std::min(popularity * mixture.top_k / count_all_experts(mixture), 1.0);
    const double touched = 1 - std::pow(1 - chance, rows);
    const double mean = rows * chance / touched;
    const double deviation = std::sqrt((mean - 1) * (1 - chance) + 1e-6);
    for (const double spread : {-1.2, 0.0, 1.2}) {
      *next++ = {mixture.experts * share * touched / 3,
                 static_cast<int>(std::clamp(std::round(mean + spread * deviation), 1.0, rows))};
    }
  }
  return load;
}

}  // namespace garfish::detail
