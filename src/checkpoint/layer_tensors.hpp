#pragma once

#include <cstdint>
#include <functional>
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
  /// Null if absent. The tensor does not count as taken.
  [[nodiscard]] const StoredTensor* find(std::string_view part) const {
    return tensors_->find(name_of(part));
  }
  [[nodiscard]] bool has(std::string_view part) const { return find(part) != nullptr; }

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
  /// Takes all that pass the test, which gets the name that a tensor has in the layer.
  void disregard_if(const std::function<bool(std::string_view name, const Shape& shape)>& test);
  /// Whether a part whose name starts so has not been taken.
  [[nodiscard]] bool has_untaken(std::string_view start) const;
  void check_all_taken() const;

  /// "'FILE': layer 'NAME'".
  [[nodiscard]] std::string subject() const;
  [[noreturn]] void reject_as_unquantized() const;

 private:
  [[nodiscard]] std::string name_of(std::string_view part) const { return concat(name(), ".", part); }

  std::string name_;
  const TensorMap* tensors_;
  std::set<const StoredTensor*> taken_;
};

}  // namespace garfish::detail
