#include "garfish/experts.hpp"

#include <algorithm>

#include "core/errors.hpp"
#include "layer/experts_plan.hpp"
#include "layer/operands.hpp"
#include "layer/packing.hpp"
#include "tuning/ranges.hpp"
#include "weights/mixture.hpp"

namespace garfish {
namespace {

using detail::check_token_count;
using detail::ExpertsLayout;
using detail::Projection;
using detail::require;

void check_projection(const Weights& weights, const LayerSpec& wanted) {
  const LayerSpec spec = LayerSpec::of(weights, wanted.activation_dtype);
  require(spec.description() == wanted.description(), "it is ", spec.description(), ", but the layer's are ",
          wanted.description());
  require(spec.gate == wanted.gate, "its gate has another formula than the layer's");
  require(!spec.has_pre_scale || spec.pre_scale_dtype == wanted.pre_scale_dtype, "its pre-scale is ",
          name(spec.pre_scale_dtype), ", but the layer's are ", name(wanted.pre_scale_dtype));
}

/// Calls `function` for both projections, and names the one that throws.
template <class Function>
void for_each_projection(const Expert& expert, std::int32_t index, const Function& function) {
  for (const Projection projection : {Projection::up, Projection::down}) {
    const bool is_up = projection == Projection::up;
    try {
      function(projection, is_up ? expert.up : expert.down);
    } catch (const Error& error) {
      detail::fail(error.code(), "the ", is_up ? "up" : "down", " projection of expert ", index, ": ",
                   error.what());
    }
  }
}

}  // namespace

ExpertsSpec ExpertsSpec::of(const ExpertWeights& weights, DType activation_dtype) {
  detail::check_expert_weights(weights);
  const Expert first = weights.expert(0);
  return {weights.mixture, LayerSpec::of(first.up, activation_dtype),
          LayerSpec::of(first.down, activation_dtype)};
}

std::size_t ExpertsSpec::expert_size() const {
  return static_cast<std::size_t>(ExpertsLayout(*this).expert_stride);
}

std::size_t ExpertsSpec::packed_size() const {
  return static_cast<std::size_t>(ExpertsLayout(*this).size());
}

std::string ExpertsSpec::description() const {
  return detail::concat(mixture.experts, " experts, top ", mixture.top_k, ", of ", up.description(), ", and ",
                        down.description());
}

void pack(const Expert& expert, const ExpertsSpec& spec, std::int32_t index, std::span<std::byte> packed,
          Device device, Stream stream) {
  const ExpertsLayout layout(spec);
  detail::check_expert_index(spec.mixture, index);
  detail::check_packed_buffer(layout.size(), packed);
  for_each_projection(expert, index, [&](Projection projection, const Weights& weights) {
    check_projection(weights, layout.of(projection).spec);
  });
  for_each_projection(expert, index, [&](Projection projection, const Weights& weights) {
    pack(weights, spec.up.activation_dtype, packed.subspan(layout.offset(index, projection)), device, stream);
  });
}

Experts::Experts(const ExpertWeights& weights, DType activation_dtype, Device device,
                 const LinearOptions& options)
    : Experts(ExpertsSpec::of(weights, activation_dtype), device, options) {
  const Buffer buffer(spec().packed_size(), device);
  for (std::int32_t index = 0; index < weights.mixture.experts; ++index) {
    const Expert each = weights.expert(index);
    for_each_projection(each, index, [](Projection /*projection*/, const Weights& layer) {
      if (layer.device().is_cuda()) detail::check_device_group_values(layer);
    });
    pack(each, spec(), index, buffer.bytes(), device);
    synchronize(device);  // Packing must finish before the expert's weights are freed.
  }
  owner_ = buffer.owner();
  packed_ = buffer.data();
}

Experts::Experts(const ExpertsSpec& spec, std::span<const std::byte> packed, Device device,
                 const LinearOptions& options)
    : Experts(Experts(spec, device, options).with_buffer(packed)) {}

Experts::Experts(const ExpertsSpec& spec, Device device, const LinearOptions& options)
    : plan_(std::make_shared<detail::ExpertsPlan>(spec, device, options)) {}

void Experts::forward(const ConstMatrix& x, const Routing& routing, const Matrix& y,
                      std::span<std::byte> workspace, Stream stream,
                      const ExpertsForwardOptions& options) const {
  const detail::ExpertsCall call = call_of(x, routing, y, workspace, stream, options);
  if (x.rows > 0) pipeline(x.rows).run(call);
}

detail::ExpertsCall Experts::call_of(const ConstMatrix& x, const Routing& routing, const Matrix& y,
                                     std::span<std::byte> workspace, Stream stream,
                                     const ExpertsForwardOptions& options) const {
  detail::check_operands(spec(), device(), x, routing, y, options);
  const std::size_t needed = x.rows > 0 ? pipeline(x.rows).workspace_size(x.rows) : 0;
  return {.packed = packed(),
          .x = x,
          .routing = routing,
          .y = y,
          .options = options,
          .workspace = detail::checked_workspace(workspace, needed, x, routing, y, options),
          .dependent_launch = plan_->dependent_launch,
          .stream = stream};
}

std::size_t Experts::workspace_size(std::int64_t max_tokens) const {
  detail::check_route_count(max_tokens, spec().mixture.top_k);
  if (max_tokens == 0) return 0;
  const auto size_of = [this](const detail::Executor& executor, std::int64_t tokens) {
    return plan_->pipeline(executor).workspace_size(tokens);
  };
  return detail::with_alignment_slack(forced_ != nullptr ? size_of(*forced_, max_tokens)
                                                         : plan_->table.workspace_size(max_tokens, size_of));
}

const ExpertsSpec& Experts::spec() const {
  return plan_->layout.spec;
}

Device Experts::device() const {
  return plan_->device;
}

Expert Experts::expert(std::int32_t index, Stream stream) const {
  const ExpertsLayout& layout = plan_->layout;
  detail::check_expert_index(layout.spec.mixture, index);
  const auto unpack = [&](Projection projection) {
    return detail::unpack(layout.of(projection), packed() + layout.offset(index, projection), device(),
                          stream);
  };
  return {unpack(Projection::up), unpack(Projection::down)};
}

Experts Experts::with_buffer(std::span<const std::byte> packed) const {
  detail::check_packed_buffer(plan_->layout.size(), packed);
  Experts layer = *this;
  layer.owner_.reset();
  layer.packed_ = packed.data();
  return layer;
}

Tactic Experts::tactic(std::int64_t tokens) const {
  check_token_count(tokens);
  return Tactic(executor(tokens).name());
}

bool Experts::is_tuned(std::int64_t tokens) const {
  check_token_count(tokens);
  return forced_ == nullptr && plan_->table.is_tuned(tokens);
}

std::vector<Tactic> Experts::tactics(std::int64_t tokens) const {
  check_token_count(tokens);
  std::vector<Tactic> result;
  // The ranking no longer changes from there on, and the cost model's counts of patches could overflow.
  for (const detail::Executor* each : plan_->table.ranked(std::min(tokens, detail::max_tuned_tokens)))
    result.push_back(Tactic(each->name()));
  return result;
}

Experts Experts::with_tactic(const Tactic& tactic) const {
  Experts layer = *this;
  layer.forced_ = &plan_->table.at(tactic.name());
  return layer;
}

const std::byte* Experts::packed() const {
  require(packed_ != nullptr, "this layer has no weights; give it a buffer with with_buffer");
  return packed_;
}

const detail::Executor& Experts::executor(std::int64_t tokens) const {
  return forced_ != nullptr ? *forced_ : plan_->table.choice(tokens);
}

detail::ExpertsPipeline Experts::pipeline(std::int64_t tokens) const {
  return plan_->pipeline(executor(tokens));
}

}  // namespace garfish
