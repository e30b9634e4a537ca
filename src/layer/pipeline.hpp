#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/executor.hpp"
#include "backend/jobs.hpp"
#include "layer/call.hpp"
#include "layer/reducer.hpp"
#include "layer/rows_out.hpp"
#include "weights/layout.hpp"

namespace garfish::detail {

/// Runs a call from end to end, with one executor for its product.
///
///  1. Rows in: a row pass gives x its norm and the form that the executor takes, unless x serves as it is.
///  2. The product, which also finishes its outputs if it can.
///  3. Rows out: the sum over ranks, and row passes for whatever is left of the finish and for the next norm.
///
/// The workspace holds the executor's scratch, then any unfinished outputs, then any copy of x. This object
/// is made for each call, and only refers to its arguments.
class Pipeline {
 public:
  /// The executor is one of this layout's. `jobs` are those of its device, and have prepared their row
  /// passes.
  Pipeline(const PackedLayout& layout, const Jobs& jobs, const Executor& executor)
      : layout_(layout),
        jobs_(jobs),
        executor_(static_cast<const ProductExecutor&>(executor)),
        traits_(executor_.traits()) {}

  /// Enough for any call with up to this many tokens.
  [[nodiscard]] std::size_t workspace_size(std::int64_t tokens) const;
  /// The bytes of workspace that `run` uses for this particular call.
  [[nodiscard]] std::size_t workspace_used(const Call& call) const;

  void run(const Call& call) const;
  /// The same with the product summed over ranks, which may use all of `workspace_size`. `spare` has room for
  /// y, and takes the sum where a residual is yet to be added.
  void run(const Call& call, Reducer& reducer, std::byte* spare) const;

 private:
  class RankPart;

  [[nodiscard]] RowsOut rows_out(const Call& call) const;
  /// Rows in, the product, and its finish.
  void multiply(const Call& call, const gpu::Exchange* exchange = nullptr) const;
  void multiply_and_finish(const Call& call, std::byte* room) const;
  /// `room` is for a copy of x.
  void run_product(const Call& call, const Matrix& outputs, std::byte* room,
                   const gpu::Exchange* exchange) const;

  /// Whether the product needs no row pass to finish its outputs.
  [[nodiscard]] bool stores_to_y(const Call& call) const;
  [[nodiscard]] std::size_t scratch_size(std::int64_t tokens) const;
  [[nodiscard]] std::size_t outputs_size(std::int64_t tokens) const;
  [[nodiscard]] std::size_t copy_size(std::int64_t tokens) const;
  [[nodiscard]] std::int64_t half_of(std::int64_t tokens) const;
  void pass_over_rows(const RowPass& pass, const Call& call) const;

  const PackedLayout& layout_;
  const Jobs& jobs_;
  const ProductExecutor& executor_;
  ProductTraits traits_;
};

}  // namespace garfish::detail
