#include "checkpoint/layer_tensors.hpp"

#include <algorithm>
#include <cmath>

#include "core/elements.hpp"
#include "core/sizes.hpp"

namespace garfish::detail {
namespace {

/// Producers differ on whether a scalar is [] or [1], and a column [N] or [N,1].
Shape without_trailing_ones(Shape shape) {
  while (!shape.empty() && shape.back() == 1) shape.pop_back();
  return shape;
}

}  // namespace

const StoredTensor& LayerTensors::take(std::string_view part) {
  disregard(part);
  return tensors_->at(name_of(part));
}

const StoredTensor& LayerTensors::take(std::string_view part, std::string_view type, const Shape& shape) {
  const StoredTensor& tensor = take(part);
  if (tensor.type == type && without_trailing_ones(tensor.shape) == without_trailing_ones(shape))
    return tensor;
  tensor.reject(ErrorCode::invalid_file,
                concat("is ", tensor.type, " ", to_string(tensor.shape),
                       " but the config and the layer's shape need ", type, " ", to_string(shape)));
}

const StoredTensor& LayerTensors::take_matrix(std::string_view part, std::string_view type) {
  const StoredTensor& tensor = take(part);
  const auto fits = [](std::int64_t size) { return size >= 1 && size <= max_layer_dimension; };
  if (tensor.shape.size() != 2 || !std::ranges::all_of(tensor.shape, fits)) {
    tensor.reject(ErrorCode::invalid_file,
                  concat("is ", to_string(tensor.shape), " but must have two dimensions from 1 to ",
                         max_layer_dimension));
  }
  return type.empty() ? tensor : take(part, type, tensor.shape);
}

const StoredTensor& LayerTensors::take_floats(std::string_view part, const Shape& shape) {
  return take(part, stored_type(take(part).float_dtype()), shape);
}

float LayerTensors::take_scalar(std::string_view part) {
  const StoredTensor& tensor = take_floats(part, {});
  const float value = load_float(tensor.read().data(), tensor.float_dtype(), 0);
  if (value > 0 && std::isfinite(value) && std::isfinite(1 / value)) return value;
  tensor.reject(ErrorCode::invalid_file, "is a scale, and must be positive and finite");
}

void LayerTensors::disregard(std::string_view part) {
  taken_.insert(find(part));
}

void LayerTensors::disregard_if_zero(std::string_view part) {
  const StoredTensor* tensor = find(part);
  // In packed words, 0 is the lowest code and not the middle one.
  if (tensor != nullptr && tensor->type != "I32" &&
      tensor->read().find_first_not_of('\0') == std::string::npos)
    disregard(part);
}

void LayerTensors::disregard_if(const std::function<bool(std::string_view name, const Shape& shape)>& test) {
  for (const auto& [key, tensor] : tensors_->under(name())) {
    if (test(key, tensor.shape)) taken_.insert(&tensor);
  }
}

bool LayerTensors::has_untaken(std::string_view start) const {
  return std::ranges::any_of(tensors_->under(name()), [&](const auto& entry) {
    return entry.first.starts_with(name_of(start)) && !taken_.contains(&entry.second);
  });
}

void LayerTensors::check_all_taken() const {
  for (const auto& [key, tensor] : tensors_->under(name())) {
    if (!taken_.contains(&tensor))
      tensor.reject(ErrorCode::invalid_file, "has no place in the layer that the config describes");
  }
}

std::string LayerTensors::subject() const {
  return concat(shown(tensors_->under(name()).front().second.file->path()), ": layer ",
                detail::quoted(name()));
}

void LayerTensors::reject_as_unquantized() const {
  fail(ErrorCode::invalid_file, subject(), " is quantized, but is one that the config leaves unquantized");
}

}  // namespace garfish::detail
