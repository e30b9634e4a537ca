#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/safetensors.hpp"

namespace garfish::detail {

/// The tensors of one layer, by the last part of their names. It remembers which of them were taken, since
/// one that is not understood would usually change the result.
class LayerTensors {
 public:
  /// The layer must have at least one tensor. A config may know it by one of `other_names`.
  LayerTensors(std::string name, const TensorMap& tensors, std::vector<std::string> other_names = {});

  [[nodiscard]] const std::string& name() const { return names_.front(); }
  /// Its own, and then the others.
  [[nodiscard]] const std::vector<std::string>& names() const { return names_; }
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
  void check_all_taken() const;

  /// "'FILE': layer 'NAME'".
  [[nodiscard]] std::string subject() const;
  [[noreturn]] void reject_as_unquantized() const;

 private:
  [[nodiscard]] std::string name_of(std::string_view part) const { return concat(name(), ".", part); }

  std::vector<std::string> names_;
  const TensorMap* tensors_;
  std::set<const StoredTensor*> taken_;
};

}  // namespace garfish::detail
