// The C interface to experts: their weights, their layers and their routers.

#include <memory>
#include <utility>

#include "c/calls.hpp"
#include "c/values.hpp"
#include "garfish/garfish.h"
#include "garfish/shard.hpp"

namespace {

using garfish::DType;
using garfish::detail::bytes;
using garfish::detail::create;
using garfish::detail::from_c;
using garfish::detail::guarded;
using garfish::detail::require;
using garfish::detail::to_c;

garfish::Expert value_of(const garfish_expert& expert) {
  require(expert.up != nullptr && expert.down != nullptr, "an expert's up or down projection is null");
  return {expert.up->value, expert.down->value};
}

/// Wraps what `make` returns in two new handles, or leaves both null.
template <class Make>
garfish_status create_expert(garfish_expert* expert, const Make& make) {
  return guarded([&] {
    GARFISH_ARGUMENT(expert) = {};
    garfish::Expert made = make();
    auto up = std::make_unique<garfish_weights>(garfish_weights{std::move(made.up)});
    auto down = std::make_unique<garfish_weights>(garfish_weights{std::move(made.down)});
    *expert = {up.release(), down.release()};
  });
}

garfish::Expert read_with(garfish_expert_reader reader, void* context, std::int32_t index) {
  garfish_expert expert{};
  const bool succeeded = reader(index, &expert, context);
  const std::unique_ptr<garfish_weights> up(expert.up);
  const std::unique_ptr<garfish_weights> down(expert.down != expert.up ? expert.down : nullptr);
  if (!succeeded) garfish::detail::fail(garfish::ErrorCode::io, "the reader failed to give expert ", index);
  return value_of(expert);
}

}  // namespace

garfish_status garfish_expert_weights_create(const garfish_mixture* mixture, const garfish_expert* experts,
                                             garfish_expert_weights** weights) {
  return create(weights, [&] {
    const std::int32_t count = GARFISH_ARGUMENT(mixture).experts;
    require(count >= 1 && count <= garfish::max_experts, "the mixture has ", count,
            " experts but must have from 1 to ", garfish::max_experts);
    std::vector<garfish::Expert> values;
    for (const garfish_expert& expert : std::span(&GARFISH_ARGUMENT(experts), count))
      values.push_back(value_of(expert));
    return garfish::ExpertWeights::of(std::move(values), from_c(*mixture));
  });
}

garfish_status garfish_expert_weights_create_from_reader(const garfish_mixture* mixture,
                                                         garfish_expert_reader reader, void* context,
                                                         garfish_expert_weights** weights) {
  return create(weights, [&] {
    require(reader != nullptr, "the argument 'reader' is null");
    return garfish::ExpertWeights{from_c(GARFISH_ARGUMENT(mixture)),
                                  [=](std::int32_t index) { return read_with(reader, context, index); }};
  });
}

garfish_status garfish_expert_weights_get_mixture(const garfish_expert_weights* weights,
                                                  garfish_mixture* mixture) {
  return guarded([&] { GARFISH_ARGUMENT(mixture) = to_c(GARFISH_ARGUMENT(weights).value.mixture); });
}

garfish_status garfish_expert_weights_read(const garfish_expert_weights* weights, int32_t index,
                                           garfish_expert* expert) {
  return create_expert(expert, [&] {
    const auto& [mixture, read] = GARFISH_ARGUMENT(weights).value;
    require(index >= 0 && index < mixture.experts, "there is no expert ", index, " among ", mixture.experts);
    return read(index);
  });
}

void garfish_expert_weights_destroy(garfish_expert_weights* weights) {
  delete weights;
}

garfish_status garfish_expert_weights_shard(const garfish_expert_weights* weights, garfish_expert_axis axis,
                                            int32_t rank, int32_t ranks, garfish_expert_weights** shard) {
  return create(shard, [&] {
    return garfish::shard(GARFISH_ARGUMENT(weights).value, garfish::ExpertAxis{axis}, rank, ranks);
  });
}

garfish_status garfish_experts_spec_of(const garfish_expert_weights* weights, garfish_dtype activation_dtype,
                                       garfish_experts_spec* spec) {
  return guarded([&] {
    GARFISH_ARGUMENT(spec) =
        to_c(garfish::ExpertsSpec::of(GARFISH_ARGUMENT(weights).value, DType{activation_dtype}));
  });
}

garfish_status garfish_experts_packed_size(const garfish_experts_spec* spec, size_t* size) {
  return guarded([&] { GARFISH_ARGUMENT(size) = from_c(GARFISH_ARGUMENT(spec)).packed_size(); });
}

garfish_status garfish_pack_expert(const garfish_expert* expert, const garfish_experts_spec* spec,
                                   int32_t index, void* packed, size_t packed_size, garfish_device device,
                                   garfish_stream stream) {
  return guarded([&] {
    garfish::pack(value_of(GARFISH_ARGUMENT(expert)), from_c(GARFISH_ARGUMENT(spec)), index,
                  bytes(packed, packed_size), from_c(device), stream);
  });
}

garfish_status garfish_experts_create(const garfish_expert_weights* weights, garfish_dtype activation_dtype,
                                      garfish_device device, const garfish_linear_options* options,
                                      garfish_experts** layer) {
  return create(layer, [&] {
    return garfish::Experts(GARFISH_ARGUMENT(weights).value, DType{activation_dtype}, from_c(device),
                            from_c(options));
  });
}

garfish_status garfish_experts_create_over(const garfish_experts_spec* spec, const void* packed,
                                           size_t packed_size, garfish_device device,
                                           const garfish_linear_options* options, garfish_experts** layer) {
  return create(layer, [&] {
    return garfish::Experts(from_c(GARFISH_ARGUMENT(spec)), bytes(packed, packed_size), from_c(device),
                            from_c(options));
  });
}

garfish_status garfish_experts_clone(const garfish_experts* layer, garfish_experts** clone) {
  return create(clone, [&] { return GARFISH_ARGUMENT(layer).value; });
}

void garfish_experts_destroy(garfish_experts* layer) {
  delete layer;
}

garfish_status garfish_experts_rebind(garfish_experts* layer, const void* packed, size_t packed_size) {
  return guarded([&] {
    garfish::Experts& experts = GARFISH_ARGUMENT(layer).value;
    experts = experts.with_buffer(bytes(packed, packed_size));
  });
}

garfish_status garfish_experts_workspace_size(const garfish_experts* layer, int64_t max_tokens,
                                              size_t* size) {
  return guarded([&] { GARFISH_ARGUMENT(size) = GARFISH_ARGUMENT(layer).value.workspace_size(max_tokens); });
}

garfish_status garfish_experts_forward(const garfish_experts* layer, const garfish_matrix* x,
                                       const garfish_routing* routing, const garfish_matrix* y,
                                       void* workspace, size_t workspace_size, garfish_stream stream,
                                       const garfish_experts_forward_options* options) {
  return guarded([&] {
    GARFISH_ARGUMENT(layer).value.forward(from_c(GARFISH_ARGUMENT(x)), from_c(GARFISH_ARGUMENT(routing)),
                                          from_c(GARFISH_ARGUMENT(y)), bytes(workspace, workspace_size),
                                          stream, from_c(options));
  });
}

garfish_status garfish_experts_get_spec(const garfish_experts* layer, garfish_experts_spec* spec) {
  return guarded([&] { GARFISH_ARGUMENT(spec) = to_c(GARFISH_ARGUMENT(layer).value.spec()); });
}

garfish_status garfish_experts_expert(const garfish_experts* layer, int32_t index, garfish_stream stream,
                                      garfish_expert* expert) {
  return create_expert(expert, [&] { return GARFISH_ARGUMENT(layer).value.expert(index, stream); });
}

garfish_status garfish_choose_experts(const garfish_matrix* logits, const garfish_routing* routing,
                                      garfish_stream stream, const garfish_router_options* options) {
  return guarded([&] {
    const auto& [ids, weights] = GARFISH_ARGUMENT(routing);
    garfish::choose_experts(from_c(GARFISH_ARGUMENT(logits)), from_c(ids), from_c(weights), from_c(options),
                            stream);
  });
}

garfish_status garfish_tune_experts(const garfish_experts_spec* spec, garfish_device device,
                                    const garfish_linear_options* layer_options,
                                    const garfish_tune_options* options, bool* complete) {
  return garfish::detail::tune_spec(spec, device, layer_options, options, complete);
}

garfish_status garfish_experts_is_tuned(const garfish_experts* layer, int64_t tokens, bool* is_tuned) {
  return guarded([&] { GARFISH_ARGUMENT(is_tuned) = GARFISH_ARGUMENT(layer).value.is_tuned(tokens); });
}
