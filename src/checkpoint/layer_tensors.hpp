#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <string_view>
#include <utility>

#include "checkpoint/safetensors.hpp"

namespace garfish::detail {

/// The tensors of one layer, by the last part of their names. It remembers which of them were taken, since
/// one that is not understood would usually change the result.
class LayerTensors {
 public:
  /// The layer must have at least one tensor.
  LayerTensors(std::string name, const TensorMap& tensors) : name_(std::move(name)), tensors_(&tensors) {}

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] bool has(std::string_view part) const { return tensors_->find(name_of(part)) != nullptr; }

  // Each of these takes a tensor, and throws if it is missing or is not as described.
  const StoredTensor& take(std::string_view part);
  const StoredTensor& take(std::string_view part, std::string_view type, const Shape& shape);
  /// It has two dimensions, each of which a layer could have. An empty `type` allows any.
  const StoredTensor& take_matrix(std::string_view part, std::string_view type = "");
  /// It holds F32, F16 or BF16.
  const StoredTensor& take_floats(std::string_view part, const Shape& shape);
  /// It holds one positive number, whose reciprocal is finite too.
  float take_scalar(std::string_view part);

  /// Takes a tensor if it is there.
  void disregard(std::string_view part);
  /// Takes a tensor of zero points if it is there and says nothing, as older symmetric layers have.
  void disregard_if_zero(std::string_view part);
  void check_all_taken() const;

  /// "'FILE': layer 'NAME'".
  [[nodiscard]] std::string subject() const;
  [[noreturn]] void reject_as_unquantized() const;

 private:
  [[nodiscard]] std::string name_of(std::string_view part) const { return concat(name_, ".", part); }

  std::string name_;
  const TensorMap* tensors_;
  std::set<std::string> taken_;
};

}  // namespace garfish::detail
