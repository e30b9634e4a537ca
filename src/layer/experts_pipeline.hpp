#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/backend.hpp"
#include "backend/experts_executor.hpp"
#include "layer/reducer.hpp"
#include "layer/rows_out.hpp"

namespace garfish::detail {

/// One call of `Experts::forward`, already checked.
struct ExpertsCall {
  const std::byte* packed;
  ConstMatrix x;
  Routing routing;
  Matrix y;
  ExpertsForwardOptions options;
  std::byte* workspace;  ///< Aligned to `workspace_alignment`, and as large as the pipeline asks.
  bool dependent_launch;
  Stream stream;
};

/// What a call keeps in its workspace.
struct ExpertsWorkspace {
  RouteTable table;
  Matrix intermediates;  ///< The up product's output, with a row for each route.
  /// The down product's output, with a row for each route. Before that product, any copy of x lies here.
  Matrix outputs;
  std::byte* copy_of_intermediates;
  std::byte* scratch;
  std::size_t size;
};

/// Runs a call of experts from end to end, with one executor for its products.
///
///  1. The routes are sorted by expert, unless they are so few that the products do that in passing.
///  2. Rows in and the up product, with its gate or activation.
///  3. Rows in and the down product.
///  4. Each token's rows are combined. Rows out follow, as for any layer.
///
/// This object is made for each call, and only refers to its arguments. Its calls have at least one token.
class ExpertsPipeline {
 public:
  /// The executor is one of this layout's.
  ExpertsPipeline(const ExpertsLayout& layout, const Backend& backend, const Executor& executor)
      : layout_(layout),
        backend_(backend),
        executor_(static_cast<const ExpertsExecutor&>(executor)),
        traits_(executor_.traits()) {}

  /// Enough for any call with up to this many tokens.
  [[nodiscard]] std::size_t workspace_size(std::int64_t tokens) const {
    return lay_out(nullptr, tokens, {}).size;
  }
  [[nodiscard]] ExpertsWorkspace lay_out(std::byte* start, std::int64_t tokens, Device device) const;

  void run(const ExpertsCall& call) const;
  /// The same with the result summed over ranks. `spare` has room for y.
  void run(const ExpertsCall& call, Reducer& reducer, std::byte* spare) const;

 private:
  class Launcher;
  class RankPart;

  [[nodiscard]] RowsOut rows_out(const ExpertsCall& call) const;

  const ExpertsLayout& layout_;
  const Backend& backend_;
  const ExpertsExecutor& executor_;
  ExpertsTraits traits_;
};

}  // namespace garfish::detail
