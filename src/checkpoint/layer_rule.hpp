#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <string_view>

#include "checkpoint/safetensors.hpp"
#include "files/json.hpp"

// Which matrices of a model are quantized unless the user says otherwise: the projections in its numbered
// blocks. The words and exceptions come from the modules of every type of model in transformers 5.27.

namespace garfish::detail {

struct Verdict {
  enum class Choice : std::uint8_t {
    quantize,
    on_request,  ///< It stays dense unless a pattern includes it.
    by_name,     ///< The same, but a pattern that takes the whole model does not count.
    never,
  };

  Choice choice = Choice::quantize;
  std::string_view reason = {};  ///< Why it stays dense, for the report.
};

/// It refers to the tensors.
class LayerRule {
 public:
  LayerRule(const Json& config, const TensorMap& tensors);

  /// For a layer whose "weight" is a matrix.
  [[nodiscard]] Verdict judge(const std::string& layer) const;

 private:
  /// Why even a pattern cannot make it a linear layer, or nothing.
  [[nodiscard]] std::string_view reason_not_linear(const std::string& layer) const;
  /// Why a layer in a block is not quantized by default, or nothing.
  [[nodiscard]] std::string_view reason_to_spare(const std::string& layer) const;
  [[nodiscard]] bool is_read_by_parent(std::string_view layer) const;
  [[nodiscard]] bool is_projection(const std::string& layer) const;

  const TensorMap* tensors_;
  std::set<std::string, std::less<>> model_types_;
  bool has_experts_;
  bool has_blocks_outside_towers_;  ///< Otherwise the tower is the model.
};

}  // namespace garfish::detail
