#include "layer/pipeline.hpp"

#include <algorithm>

#include "backend/aligned_rows.hpp"
#include "layer/rows_in.hpp"

namespace garfish::detail {

class Pipeline::RankPart final : public Part {
 public:
  RankPart(const Pipeline& pipeline, const Call& call) : pipeline_(pipeline), call_(call) {
    call_.options.residual = {};  // It is added once, to the sum.
  }

  void write(std::int64_t first_row, const Matrix& to) const override {
    Call rows = call_.row_range(first_row, to.rows);
    rows.y = to;
    pipeline_.multiply(rows);
  }

  [[nodiscard]] bool can_push(const gpu::Exchange& exchange) const override {
    return pipeline_.executor_.can_push(exchange);
  }

  void push(const gpu::Exchange& exchange) const override { pipeline_.multiply(call_, &exchange); }

 private:
  const Pipeline& pipeline_;
  Call call_;
};

std::size_t Pipeline::workspace_size(std::int64_t tokens) const {
  return scratch_size(tokens) + outputs_size(tokens) + copy_size(tokens);
}

std::size_t Pipeline::workspace_used(const Call& call) const {
  const std::int64_t tokens = call.x.rows;
  if (!stores_to_y(call)) return workspace_size(tokens);
  return scratch_size(tokens) + (RowsIn(layout_, traits_.input).needs_pass(call) ? copy_size(tokens) : 0);
}

void Pipeline::run(const Call& call) const {
  multiply(call);
  rows_out(call).normalize();
}

void Pipeline::run(const Call& call, Reducer& reducer, std::byte* spare) const {
  rows_out(call).sum(RankPart(*this, call), reducer, spare);
}

RowsOut Pipeline::rows_out(const Call& call) const {
  const ForwardOptions& options = call.options;
  return {jobs_,
          call.y,
          options.residual,
          options.next_norm,
          options.normed,
          call.dependent_launch,
          traits_.overlaps,
          call.stream};
}

void Pipeline::multiply(const Call& call, const gpu::Exchange* exchange) const {
  const std::int64_t tokens = call.x.rows;
  std::byte* const room = call.workspace + scratch_size(tokens);
  if (!stores_to_y(call)) {
    multiply_and_finish(call, room);
  } else if (call.options.norm.weight.data == nullptr || tokens <= traits_.slab_tokens) {
    run_product(call, call.y, room, exchange);
  } else {
    call.for_each_part(traits_.slab_tokens,
                       [&](const Call& slab) { run_product(slab, slab.y, room, nullptr); });
  }
}

void Pipeline::multiply_and_finish(const Call& call, std::byte* room) const {
  const std::int64_t tokens = call.x.rows;
  // The workspace has room for 16-bit outputs. Those in f32 are made in two halves, so that it need not be
  // twice as large.
  const LayerSpec& spec = layout_.spec;
  const bool is_widened = call.y.dtype != spec.activation_dtype;
  call.for_each_part(is_widened ? half_of(tokens) : tokens, [&](const Call& turn) {
    const Matrix outputs = aligned_matrix_at(room, call.y.dtype, turn.y.rows, spec.outputs, call.y.device);
    run_product(turn, outputs, room + outputs_size(tokens), nullptr);
    pass_over_rows({.x = outputs,
                    .bias = is_widened ? layout_.cublas_bias(call.packed, call.y.device) : ConstMatrix(),
                    .finish = Finish::of(spec.gate, turn.options),
                    .to = turn.y},
                   call);
  });
}

void Pipeline::run_product(const Call& call, const Matrix& outputs, std::byte* room,
                           const gpu::Exchange* exchange) const {
  const ForwardOptions& options = call.options;
  const RowsIn rows_in(layout_, traits_.input);
  const bool follows_pass = rows_in.needs_pass(call);
  ProductInput x;
  if (follows_pass) {
    const RowPass pass = rows_in.pass(call, room, call.x.rows);
    pass_over_rows(pass, call);
    x = {.rows = pass.to, .token_scales = pass.token_scales, .group_scales = pass.group_scales};
  } else {
    x = rows_in.as_given(call);
  }
  executor_.run({.packed = call.packed,
                 .settled = call.settled,
                 .x = x,
                 .alpha = options.device_alpha != nullptr ? 1 : options.alpha,
                 .device_alpha = options.device_alpha,
                 .finish = traits_.finishes ? Finish::of(layout_.spec.gate, options) : Finish(),
                 .y = outputs,
                 .exchange = exchange,
                 .scratch = call.workspace,
                 // A product may always overlap our own row pass.
                 .dependent = traits_.overlaps && (call.dependent_launch || follows_pass),
                 .stream = call.stream});
}

bool Pipeline::stores_to_y(const Call& call) const {
  if (traits_.finishes) return true;
  const LayerSpec& spec = layout_.spec;
  const bool lacks_bias = spec.has_bias && call.y.dtype != spec.activation_dtype;
  return Finish::of(spec.gate, call.options).changes_nothing() && !lacks_bias && has_aligned_rows(call.y) &&
         call.y.rows % traits_.token_multiple == 0;
}

std::size_t Pipeline::scratch_size(std::int64_t tokens) const {
  return round_up(executor_.scratch_size(tokens), workspace_alignment);
}

std::size_t Pipeline::outputs_size(std::int64_t tokens) const {
  if (traits_.finishes) return 0;
  const LayerSpec& spec = layout_.spec;
  return std::max(
      aligned_matrix_size(spec.activation_dtype, round_up(tokens, traits_.token_multiple), spec.outputs),
      aligned_matrix_size(DType::f32, half_of(tokens), spec.outputs));
}

std::size_t Pipeline::copy_size(std::int64_t tokens) const {
  return RowsIn(layout_, traits_.input).size(std::min(tokens, traits_.slab_tokens));
}

std::int64_t Pipeline::half_of(std::int64_t tokens) const {
  return round_up(ceil_div(tokens, 2), traits_.token_multiple);
}

void Pipeline::pass_over_rows(const RowPass& pass, const Call& call) const {
  jobs_.pass_over_rows(pass, call.dependent_launch && traits_.overlaps, call.stream);
}

}  // namespace garfish::detail
