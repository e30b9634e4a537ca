#pragma once

#include <cmath>
#include <cstdint>

#include "reference/judging.hpp"
#include "weights/routes.hpp"

// The jobs that the check of a layer of experts needs besides those for its products.

namespace garfish::detail {

/// Copies the rows of some routes.
struct PickRoutes {
  ConstMatrix from;
  const std::int32_t* routes;  ///< One for each row of `to`.
  const int* row_of_route;     ///< Null if `from` has a row for each token.
  int top_k;
  ConstMatrix weights;  ///< Of all routes. If they are given, they multiply the rows.
  Matrix to;

  [[nodiscard]] constexpr std::int64_t count() const { return to.rows * to.columns; }

  GARFISH_HOST_DEVICE void operator()(std::int64_t index) const {
    const int route = routes[index / to.columns];
    const int row = row_of_route != nullptr ? row_of_route[route] : route / top_k;
    const float weight = weights.data != nullptr ? load_float(weights, route / top_k, route % top_k) : 1;
    store_float(to, index / to.columns, index % to.columns,
                weight * load_float(from, row, index % to.columns));
  }
};

/// The rows that are to be combined.
struct RouteRows {
  ConstMatrix rows;
  const int* row_of_route;
  int top_k;
  ConstMatrix weights;  ///< Absent if each is 1.
};

/// As `ExpectOutputs`, for each token's weighted sum in the type of the rows.
struct ExpectCombined {
  RouteRows terms;
  OutputSample sample;
  Expectation* expectations;

  [[nodiscard]] constexpr std::int64_t count() const { return sample.count(); }

  GARFISH_HOST_DEVICE void operator()(std::int64_t run) const {
    const auto& [rows, row_of_route, top_k, weights] = terms;
    const std::int64_t token = sample.pick(run) / rows.columns;
    Expectation sum{};
    for (int choice = 0; choice < top_k; ++choice) {
      const int row = row_of_route[token * top_k + choice];
      if (row == nowhere) continue;
      const double weight = weights.data != nullptr ? load_float(weights, token, choice) : 1;
      const double term = weight * load_float(rows, row, sample.pick(run) % rows.columns);
      sum = {sum.value + term, sum.bound + top_k * 0x1p-23 * std::fabs(term), std::hypot(sum.typical, term)};
    }
    expectations[run] = rounded_to(rows.dtype, sum);
  }
};

}  // namespace garfish::detail
