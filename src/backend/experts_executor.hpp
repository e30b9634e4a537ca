#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/executor.hpp"
#include "weights/experts_layout.hpp"
#include "weights/routes.hpp"

namespace garfish::detail {

/// What the pipeline has to know of an executor of experts, to do the rest of a call for it.
struct ExpertsTraits {
  InputForm up_input = {};
  InputForm down_input = {};
  /// Whether the up product finds each route's row in x. If not, a row pass copies them in order.
  bool gathers = false;
  /// Up to this many routes, the products sort the routes themselves and need no table.
  int most_unsorted_routes = 0;
  /// As in `ProductTraits`.
  bool overlaps = false;
};

/// One projection of all experts, each for the rows of its routes.
struct RoutedProduct {
  Projection projection;
  const std::byte* packed;  ///< The whole layer's.
  Routes routes;
  RouteTable table;
  /// Whether the table is filled. If not, the up product fills its `row_of_route`, and nothing else.
  bool is_sorted;
  ProductInput x;
  bool gathers;  ///< x has a row for each token, and not for each route.
  Finish finish;
  Matrix y;            ///< Aligned rows, one for each route.
  std::byte* scratch;  ///< Aligned to `workspace_alignment`.
  bool dependent;
  Stream stream;
};

/// A tactic made ready for a layer of experts. It runs the two products; `ExpertsPipeline` does the rest.
class ExpertsExecutor : public Executor {
 public:
  [[nodiscard]] virtual ExpertsTraits traits() const = 0;
  /// How the route table of a call with this many tokens must be cut into token blocks.
  [[nodiscard]] virtual BlockCut block_cut(std::int64_t tokens) const = 0;
  /// Does not allocate, lock or wait for the device.
  virtual void run(const RoutedProduct& product) const = 0;
};

}  // namespace garfish::detail
