#include "garfish/linear.hpp"

#include "core/errors.hpp"
#include "layer/layer_plan.hpp"
#include "layer/operands.hpp"
#include "layer/packing.hpp"

namespace garfish {

using detail::check_token_count;
using detail::require;
using detail::with_alignment_slack;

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
  detail::check_packed_buffer(plan_->layout.size, packed);
}

Linear::Linear(const LayerSpec& spec, Device device, const LinearOptions& options)
    : plan_(std::make_shared<detail::LayerPlan>(spec, device, options)) {}

void Linear::forward(const ConstMatrix& x, const Matrix& y, std::span<std::byte> workspace, Stream stream,
                     const ForwardOptions& options) const {
  detail::check_operands(spec(), device(), x, y, options);
  if (x.rows == 0) return;

  const detail::Pipeline pipeline = plan_->pipeline(executor(x.rows));
  detail::Call call = call_of(x, y, stream, options);
  call.workspace = detail::checked_workspace(workspace, pipeline.workspace_used(call), x, y, options);
  pipeline.run(call);
}

detail::Call Linear::call_of(const ConstMatrix& x, const Matrix& y, Stream stream,
                             const ForwardOptions& options) const {
  return {.packed = packed(),
          .settled = settled_,
          .x = x,
          .y = y,
          .options = options,
          .dependent_launch = plan_->dependent_launch,
          .stream = stream};
}

std::size_t Linear::workspace_size(std::int64_t max_tokens) const {
  check_token_count(max_tokens);
  if (max_tokens == 0) return 0;
  const auto size_of = [this](const detail::Executor& executor, std::int64_t tokens) {
    return plan_->pipeline(executor).workspace_size(tokens);
  };
  return with_alignment_slack(forced_ != nullptr ? size_of(*forced_, max_tokens)
                                                 : plan_->table.workspace_size(max_tokens, size_of));
}

const LayerSpec& Linear::spec() const {
  return plan_->layout.spec;
}

Device Linear::device() const {
  return plan_->device;
}

Weights Linear::weights(Stream stream) const {
  return detail::unpack(plan_->layout, packed(), device(), stream);
}

Linear Linear::with_buffer(std::span<const std::byte> packed) const {
  detail::check_packed_buffer(plan_->layout.size, packed);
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
  return forced_ == nullptr && plan_->table.is_tuned(tokens);
}

std::vector<Tactic> Linear::tactics(std::int64_t tokens) const {
  check_token_count(tokens);
  std::vector<Tactic> result;
  for (const detail::Executor* each : plan_->table.ranked(tokens)) result.push_back(Tactic(each->name()));
  return result;
}

Linear Linear::with_tactic(const Tactic& tactic) const {
  Linear layer = *this;
  layer.forced_ = &plan_->table.at(tactic.name());
  return layer;
}

const std::byte* Linear::packed() const {
  require(packed_ != nullptr, "this layer has no weights; give it a buffer with with_buffer");
  return packed_;
}

const detail::Executor& Linear::executor(std::int64_t tokens) const {
  return forced_ != nullptr ? *forced_ : plan_->table.choice(tokens);
}

}  // namespace garfish
