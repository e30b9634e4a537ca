#include "garfish/linear.hpp"

#include <algorithm>
#include <functional>

#include "api/layer_plan.hpp"
#include "api/packing.hpp"
#include "core/elements.hpp"
#include "core/errors.hpp"
#include "core/matrix_checks.hpp"
#include "core/sizes.hpp"
#include "tuning/ranges.hpp"

namespace garfish {

using detail::require;

namespace {

void check_token_count(std::int64_t tokens) {
  require(tokens >= 0 && tokens <= detail::max_token_count, "a call has ", tokens,
          " rows, but must have from 0 to ", detail::max_token_count);
}

/// The caller's workspace may start anywhere, so there is room to align it.
std::size_t with_alignment_slack(std::size_t size) {
  return size == 0 ? 0 : size + detail::workspace_alignment - 1;
}

std::span<const std::byte> bytes_of(const ConstMatrix& matrix) {
  return {static_cast<const std::byte*>(matrix.data), detail::extent_bytes(matrix)};
}

bool overlap(std::span<const std::byte> one, std::span<const std::byte> other) {
  constexpr std::less before;
  return !one.empty() && !other.empty() && before(one.data(), other.data() + other.size()) &&
         before(other.data(), one.data() + one.size());
}

/// Separate columns of one buffer have overlapping extents, but no element in common.
bool are_side_by_side(const ConstMatrix& x, const ConstMatrix& y) {
  const std::int64_t stride = y.row_stride;
  if (x.row_stride != stride || x.column_stride != 1 || stride == 0) return false;
  const std::int64_t distance = (bytes_of(y).data() - bytes_of(x).data()) / detail::byte_width(y.dtype);
  const std::int64_t first_column = (distance % stride + stride) % stride;
  return first_column >= x.columns && first_column + y.columns <= stride;
}

void check_operands(const LayerSpec& spec, Device device, const ConstMatrix& x, const ConstMatrix& y) {
  check_token_count(x.rows);
  detail::check_matrix("x", x, x.rows, spec.inputs, device);
  detail::check_matrix("y", y, x.rows, spec.outputs, device);
  detail::check_dtype("x", x, spec.activation_dtype);
  detail::check_dtype("y", y, spec.activation_dtype);
  require(y.column_stride == 1 || y.columns == 1, "y has the column stride ", y.column_stride,
          " but its rows must be contiguous");
  detail::check_distinct_elements("y", y);
  require(!overlap(bytes_of(x), bytes_of(y)) || are_side_by_side(x, y), "x and y overlap");
}

}  // namespace

Linear::Linear(const Weights& weights, DType activation_dtype, Device device, const LinearOptions& options)
    : plan_(std::make_shared<detail::LayerPlan>(LayerSpec::of(weights, activation_dtype), device, options)),
      settled_(true) {
  if (weights.device().is_cuda()) detail::check_device_group_values(weights);
  const Buffer buffer(spec().packed_size(), device);
  pack(weights, activation_dtype, buffer.bytes(), device);
  synchronize(device);
  owner_ = buffer.owner();
  packed_ = buffer.data();
}

Linear::Linear(const LayerSpec& spec, std::span<const std::byte> packed, Device device,
               const LinearOptions& options)
    : plan_(std::make_shared<detail::LayerPlan>(spec, device, options)), packed_(packed.data()) {
  detail::check_packed_buffer(plan_->layout, packed);
}

void Linear::forward(const ConstMatrix& x, const Matrix& y, std::span<std::byte> workspace, Stream stream,
                     const ForwardOptions& options) const {
  check_operands(spec(), device(), x, y);
  if (x.rows == 0) return;

  const detail::Executor& chosen = executor(x.rows);
  const std::size_t needed = chosen.workspace_used(x, y);
  void* aligned = workspace.data();
  if (needed > 0) {
    std::size_t available = workspace.size();
    require(aligned != nullptr && available >= with_alignment_slack(needed), "the workspace has ",
            aligned != nullptr ? available : 0, " bytes but ", x.rows, " rows need ",
            with_alignment_slack(needed), "; ask workspace_size()");
    std::align(detail::workspace_alignment, needed, aligned, available);
    const std::span used(static_cast<const std::byte*>(aligned), needed);
    require(!overlap(used, bytes_of(x)) && !overlap(used, bytes_of(y)), "the workspace overlaps x or y");
  }
  chosen.run({.packed = packed_,
              .x = x,
              .y = y,
              .alpha = options.alpha,
              .workspace = static_cast<std::byte*>(aligned),
              .stream = stream,
              .dependent_launch = plan_->dependent_launch,
              .settled = settled_});
}

std::size_t Linear::workspace_size(std::int64_t max_tokens) const {
  check_token_count(max_tokens);
  if (max_tokens == 0) return 0;
  return with_alignment_slack(forced_ != nullptr ? forced_->workspace_size(max_tokens)
                                                 : plan_->table.workspace_size(max_tokens));
}

const LayerSpec& Linear::spec() const {
  return plan_->layout.spec;
}

Device Linear::device() const {
  return plan_->device;
}

Weights Linear::weights(Stream stream) const {
  return detail::unpack(plan_->layout, packed_, device(), stream);
}

Linear Linear::with_buffer(std::span<const std::byte> packed) const {
  detail::check_packed_buffer(plan_->layout, packed);
  Linear layer = *this;
  layer.owner_.reset();
  layer.packed_ = packed.data();
  layer.settled_ = false;
  return layer;
}

Linear Linear::settled() const {
  Linear layer = *this;
  layer.settled_ = true;
  return layer;
}

Tactic Linear::tactic(std::int64_t tokens) const {
  check_token_count(tokens);
  return Tactic(executor(tokens).name());
}

bool Linear::is_tuned(std::int64_t tokens) const {
  check_token_count(tokens);
  return forced_ == nullptr &&
         std::ranges::binary_search(plan_->tuned_ranges, detail::tuned_range_end(tokens));
}

std::vector<Tactic> Linear::tactics(std::int64_t tokens) const {
  check_token_count(tokens);
  std::vector<Tactic> result;
  for (const detail::Executor* each : plan_->table.ranked(tokens)) result.push_back(Tactic(each->name()));
  return result;
}

Linear Linear::with_tactic(const Tactic& tactic) const {
  Linear layer = *this;
  layer.forced_ = plan_->table.find(tactic.name());
  require(layer.forced_ != nullptr, "this layer has no tactic '", tactic.name(), "'");
  return layer;
}

const detail::Executor& Linear::executor(std::int64_t tokens) const {
  return forced_ != nullptr ? *forced_ : plan_->table.choice(tokens);
}

}  // namespace garfish
