#pragma once

#include <optional>
#include <string>

#include "checkpoint/safetensors.hpp"
#include "files/json.hpp"
#include "garfish/model.hpp"

// A tied head shares its weights with the embedding. To quantize it, it gets tensors of its own, and the
// config says that it is tied no longer.

namespace garfish::detail {

struct TiedHead {
  std::string name;       ///< What the file would call it if it had a tensor.
  std::string embedding;  ///< The tensor that holds its weights.
};

/// Absent if the file has a head, or if it does not show what readers would call one.
std::optional<TiedHead> find_tied_head(const Json& config, const TensorMap& tensors);

/// Refuses a head whose config may tie more than it to the embedding, since that would come loose too.
void check_may_untie(const Json& config, const TensorMap& tensors, const std::string& head);

bool is_quantized_head(const LayerReport& layer);
void untie_head(nlohmann::json& config);

}  // namespace garfish::detail
