#include "tuning/invariance.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <string>

namespace garfish::detail {
namespace {

/// The logarithm of a geometric mean, in which being a tenth slower counts the same at any batch size.
double cost_of(const Executors& executors) {
  double cost = 0;
  for (std::int64_t tokens = 1; tokens <= 4096; tokens *= 2) {
    double least = std::numeric_limits<double>::infinity();
    for (const auto& executor : executors) least = std::min(least, executor->estimated_us(tokens));
    cost += std::log(least);
  }
  return cost;
}

}  // namespace

Executors keep_one_summation_order(Executors executors) {
  std::map<std::string, Executors> by_order;
  for (auto& executor : executors) {
    const std::string order = executor->summation_order();
    if (!order.empty()) by_order[order].push_back(std::move(executor));
  }
  Executors best;
  double least = std::numeric_limits<double>::infinity();
  for (auto& [order, members] : by_order) {
    if (const double cost = cost_of(members); cost < least) {
      least = cost;
      best = std::move(members);
    }
  }
  return best;
}

}  // namespace garfish::detail
