#include "layer/experts_pipeline.hpp"

#include <algorithm>
#include <utility>

#include "backend/aligned_rows.hpp"
#include "layer/rows_in.hpp"

namespace garfish::detail {

/// Enqueues the steps of one call.
class ExpertsPipeline::Launcher {
 public:
  Launcher(const ExpertsPipeline& pipeline, const ExpertsCall& call)
      : pipeline_(pipeline),
        call_(call),
        workspace_(pipeline.lay_out(call.workspace, call.x.rows, call.x.device)),
        routes_{call.routing, mixture().first_expert, mixture().experts},
        is_sorted_(routes_.count() > traits().most_unsorted_routes || needs_routed_pass(Projection::up) ||
                   needs_routed_pass(Projection::down)) {}

  /// Enqueues the sort and both products, and returns the step that combines their rows.
  [[nodiscard]] Combining multiply() {
    if (is_sorted_) {
      dispatcher().sort({routes_, pipeline_.executor_.block_cut(call_.x.rows), workspace_.table},
                        next_is_dependent(), call_.stream);
    }
    project(Projection::up, call_.x, static_cast<std::byte*>(workspace_.outputs.data),
            workspace_.intermediates);
    project(Projection::down, workspace_.intermediates, workspace_.copy_of_intermediates, workspace_.outputs);
    return {.rows = workspace_.outputs,
            .row_of_route = workspace_.table.row_of_route,
            .top_k = mixture().top_k,
            .weights = mixture().weights_on_input ? ConstMatrix() : call_.routing.weights,
            .residual = call_.options.residual,
            .y = call_.y};
  }

 private:
  [[nodiscard]] const ExpertsLayout& layout() const { return pipeline_.layout_; }
  [[nodiscard]] const Mixture& mixture() const { return layout().spec.mixture; }
  [[nodiscard]] const ExpertsTraits& traits() const { return pipeline_.traits_; }
  [[nodiscard]] const Dispatcher& dispatcher() const { return pipeline_.backend_.dispatcher(); }
  [[nodiscard]] InputForm input_of(Projection projection) const {
    return projection == Projection::up ? traits().up_input : traits().down_input;
  }

  /// Whether the next launch may be a dependent one (PDL). Without `dependent_launch`, only the first must
  /// not be, since the others follow our own kernels.
  bool next_is_dependent() {
    return (std::exchange(has_launched_, true) || call_.dependent_launch) && traits().overlaps;
  }

  /// Whether the product's input needs a row pass that writes a row for each route, and knows the route's
  /// expert.
  [[nodiscard]] bool needs_routed_pass(Projection projection) const {
    if (projection == Projection::up && (mixture().weights_on_input || !traits().gathers)) return true;
    const LayerSpec& spec = layout().of(projection).spec;
    return input_of(projection).encoding != Encoding::as_given &&
           (spec.has_pre_scale || spec.order_length > 0 || uses_input_scale(spec.scheme.input_rounding));
  }

  /// `room` is for a copy of x.
  void project(Projection projection, const ConstMatrix& x, std::byte* room, const Matrix& y) {
    const bool is_up = projection == Projection::up;
    const bool is_routed = needs_routed_pass(projection);
    const ProductInput input = input_for(projection, x, room);
    pipeline_.executor_.run(
        {.projection = projection,
         .packed = call_.packed,
         .routes = routes_,
         .table = workspace_.table,
         .is_sorted = is_sorted_,
         .x = input,
         .gathers = is_up && !is_routed,
         .finish = is_up ? Finish::of(layout().spec.up.gate, {.activation = mixture().activation}) : Finish(),
         .y = y,
         .scratch = workspace_.scratch,
         .dependent = next_is_dependent(),
         .stream = call_.stream});
  }

  /// Enqueues any row pass that x needs.
  ProductInput input_for(Projection projection, const ConstMatrix& x, std::byte* room) {
    const RowsIn rows_in(layout().of(projection), input_of(projection));
    const Call rows{.packed = call_.packed + layout().offset(0, projection),
                    .settled = true,  // Only a routed pass reads the buffer, and that always waits first.
                    .x = x,
                    .y = {},
                    .dependent_launch = false,
                    .stream = call_.stream};
    const bool is_routed = needs_routed_pass(projection);
    if (!is_routed && !rows_in.needs_pass(rows)) return rows_in.as_given(rows);

    const RowPass pass = rows_in.pass(rows, room, is_routed ? routes_.count() : x.rows);
    if (is_routed) {
      const bool is_up = projection == Projection::up;
      dispatcher().pass_over_rows({.pass = pass,
                                   .routes = routes_,
                                   .table = workspace_.table,
                                   .expert_stride = layout().expert_stride,
                                   .gathers = is_up,
                                   .weighs = is_up && mixture().weights_on_input},
                                  next_is_dependent(), call_.stream);
    } else {
      pipeline_.backend_.jobs().pass_over_rows(pass, next_is_dependent(), call_.stream);
    }
    return {.rows = pass.to, .token_scales = pass.token_scales, .group_scales = pass.group_scales};
  }

  const ExpertsPipeline& pipeline_;
  const ExpertsCall& call_;
  ExpertsWorkspace workspace_;
  Routes routes_;
  bool is_sorted_;
  bool has_launched_ = false;
};

/// This rank's part of a sum over ranks. The products have already run, so writing it only combines their
/// rows.
class ExpertsPipeline::RankPart final : public Part {
 public:
  RankPart(const ExpertsPipeline& pipeline, const Combining& combining, Stream stream)
      : pipeline_(pipeline), combining_(combining), stream_(stream) {
    combining_.residual = {};  // It is added once, to the sum.
  }

  void write(std::int64_t first_row, const Matrix& to) const override {
    Combining rows = combining_;
    rows.row_of_route += first_row * rows.top_k;
    if (rows.weights.data != nullptr) rows.weights = rows.weights.row_range(first_row, to.rows);
    rows.y = to;
    pipeline_.backend_.dispatcher().combine(rows, nullptr, pipeline_.traits_.overlaps, stream_);
  }

  [[nodiscard]] bool can_push(const gpu::Exchange& /*exchange*/) const override { return true; }

  void push(const gpu::Exchange& exchange) const override {
    pipeline_.backend_.dispatcher().combine(combining_, &exchange, pipeline_.traits_.overlaps, stream_);
  }

 private:
  const ExpertsPipeline& pipeline_;
  Combining combining_;
  Stream stream_;
};

ExpertsWorkspace ExpertsPipeline::lay_out(std::byte* start, std::int64_t tokens, Device device) const {
  const ExpertsSpec& spec = layout_.spec;
  const DType dtype = spec.up.activation_dtype;
  const std::int64_t routes = tokens * spec.mixture.top_k;
  std::size_t size = 0;
  const auto take = [&](std::size_t bytes) {
    const std::size_t offset = std::exchange(size, size + round_up(bytes, workspace_alignment));
    return start != nullptr ? start + offset : nullptr;
  };
  const auto rows_of = [&](std::int64_t columns, std::size_t least_bytes) {
    std::byte* address = take(std::max(aligned_matrix_size(dtype, routes, columns), least_bytes));
    return aligned_matrix_at(address, dtype, routes, columns, device);
  };
  const bool copies_intermediates = traits_.down_input.encoding != Encoding::as_given &&
                                    always_needs_row_pass(spec.down, traits_.down_input);
  return {.table = {.counts = reinterpret_cast<RouteTable::Counts*>(take(sizeof(RouteTable::Counts))),
                    .blocks = reinterpret_cast<TokenBlock*>(take(routes * sizeof(TokenBlock))),
                    .route_of_row = reinterpret_cast<int*>(take(routes * sizeof(int))),
                    .row_of_route = reinterpret_cast<int*>(take(routes * sizeof(int)))},
          .intermediates = rows_of(spec.intermediate_size(), 0),
          .outputs = rows_of(spec.hidden_size(), RowsIn(layout_.up, traits_.up_input).size(routes)),
          .copy_of_intermediates =
              take(copies_intermediates ? RowsIn(layout_.down, traits_.down_input).size(routes) : 0),
          .scratch = take(executor_.scratch_size(tokens)),
          .size = size};
}

void ExpertsPipeline::run(const ExpertsCall& call) const {
  backend_.dispatcher().combine(Launcher(*this, call).multiply(), nullptr, traits_.overlaps, call.stream);
  rows_out(call).normalize();
}

void ExpertsPipeline::run(const ExpertsCall& call, Reducer& reducer, std::byte* spare) const {
  rows_out(call).sum(RankPart(*this, Launcher(*this, call).multiply(), call.stream), reducer, spare);
}

RowsOut ExpertsPipeline::rows_out(const ExpertsCall& call) const {
  const auto& [residual, next_norm, normed] = call.options;
  return {backend_.jobs(),       call.y,           residual,   next_norm, normed,
          call.dependent_launch, traits_.overlaps, call.stream};
}

}  // namespace garfish::detail
