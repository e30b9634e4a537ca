#pragma once

#include <cstdint>

#include "backend/executor.hpp"
#include "backend/interface.hpp"
#include "backend/row_pass.hpp"
#include "garfish/router.hpp"
#include "weights/routes.hpp"

namespace garfish::detail {

/// One call of `choose_experts`, already checked.
struct Choosing {
  ConstMatrix logits;
  Matrix ids;
  Matrix weights;
  RouterOptions options;
};

struct Sorting {
  Routes routes;
  BlockCut cut;
  RouteTable table;  ///< Gets the result.
};

/// A row pass that writes one row for each route in the table, in the form that the route's expert takes. It
/// has no norm and no finish. Its pre-scale, order and constants point to the first expert's.
struct RoutedPass {
  RowPass pass;
  Routes routes;
  RouteTable table;
  std::int64_t expert_stride;
  bool gathers;  ///< x has a row for each token, and not yet for each route.
  bool weighs;   ///< A row is first multiplied by its route's weight, and rounded to x's type.
};

/// Gives each token the sum of its routes' rows, in f32 and in the order of its choices.
struct Combining {
  ConstMatrix rows;  ///< One for each route, with aligned rows.
  const int* row_of_route;
  int top_k;
  ConstMatrix weights;  ///< Absent if they were applied to the inputs.
  ConstMatrix residual;
  Matrix y;
};

/// A device's work on routes: all that a layer of experts does besides its products. It runs in stream order,
/// and can be captured. With `dependent`, a step is a dependent launch (PDL), and may start while the
/// previous kernel is finishing.
class Dispatcher : public Interface {
 public:
  /// Does everything that may block, such as loading kernels. Call it before any other member.
  virtual void prepare() const = 0;
  virtual void choose(const Choosing& job, Stream stream) const = 0;
  virtual void sort(const Sorting& job, bool dependent, Stream stream) const = 0;
  virtual void pass_over_rows(const RoutedPass& job, bool dependent, Stream stream) const = 0;
  /// With an exchange, the sums go to the inboxes of ranks, and y only gives their shape and type.
  virtual void combine(const Combining& job, const gpu::Exchange* exchange, bool dependent,
                       Stream stream) const = 0;
};

}  // namespace garfish::detail
