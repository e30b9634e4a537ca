// The C interface to checkpoints.

#include "garfish/checkpoint.hpp"

#include "c/calls.hpp"
#include "c/values.hpp"

struct garfish_checkpoint {
  garfish::Checkpoint value;
};

using garfish::detail::create;
using garfish::detail::from_c;
using garfish::detail::guarded;

namespace {

const char* name_at(const std::vector<std::string>& layers, size_t index) {
  garfish::detail::require(index < layers.size(), "there is no layer ", index, " in a checkpoint with ",
                           layers.size());
  return layers[index].c_str();
}

}  // namespace

garfish_status garfish_checkpoint_open(const char* path, const garfish_checkpoint_options* options,
                                       garfish_checkpoint** checkpoint) {
  return create(checkpoint,
                [&] { return garfish::Checkpoint::open(&GARFISH_ARGUMENT(path), from_c(options)); });
}

garfish_status garfish_checkpoint_layer_count(const garfish_checkpoint* checkpoint, size_t* count) {
  return guarded([&] { GARFISH_ARGUMENT(count) = GARFISH_ARGUMENT(checkpoint).value.layers().size(); });
}

garfish_status garfish_checkpoint_layer_name(const garfish_checkpoint* checkpoint, size_t index,
                                             const char** name) {
  return guarded(
      [&] { GARFISH_ARGUMENT(name) = name_at(GARFISH_ARGUMENT(checkpoint).value.layers(), index); });
}

garfish_status garfish_checkpoint_weights(const garfish_checkpoint* checkpoint, const char* name,
                                          garfish_weights** weights) {
  return create(weights, [&] { return GARFISH_ARGUMENT(checkpoint).value.weights(&GARFISH_ARGUMENT(name)); });
}

garfish_status garfish_checkpoint_expert_layer_count(const garfish_checkpoint* checkpoint, size_t* count) {
  return guarded(
      [&] { GARFISH_ARGUMENT(count) = GARFISH_ARGUMENT(checkpoint).value.expert_layers().size(); });
}

garfish_status garfish_checkpoint_expert_layer_name(const garfish_checkpoint* checkpoint, size_t index,
                                                    const char** name) {
  return guarded(
      [&] { GARFISH_ARGUMENT(name) = name_at(GARFISH_ARGUMENT(checkpoint).value.expert_layers(), index); });
}

garfish_status garfish_checkpoint_experts(const garfish_checkpoint* checkpoint, const char* name,
                                          garfish_expert_weights** weights) {
  return create(weights, [&] { return GARFISH_ARGUMENT(checkpoint).value.experts(&GARFISH_ARGUMENT(name)); });
}

void garfish_checkpoint_destroy(garfish_checkpoint* checkpoint) {
  delete checkpoint;
}
