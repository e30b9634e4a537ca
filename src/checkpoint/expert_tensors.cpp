#include "checkpoint/expert_tensors.hpp"

#include <algorithm>
#include <set>

#include "checkpoint/expert_names.hpp"
#include "checkpoint/names.hpp"

namespace garfish::detail {
namespace {

/// A dense model of a type that can have experts may store empty stacks. llm-compressor leaves an empty table
/// for pruned experts behind where it has pruned none.
bool is_leftover(const StoredTensor& tensor) {
  return tensor.byte_count() == 0;
}

/// Refuses experts in a vision or audio tower, since a family's formula is known only for its language model.
void check_in_language_model(const StoredTensor& tensor) {
  for (const std::string_view part : parts_of(tensor.name)) {
    if (part.starts_with("vis") || part.starts_with("audio"))
      tensor.reject(ErrorCode::unsupported, "belongs to experts outside the language model");
  }
}

}  // namespace

std::vector<std::string> find_expert_modules(const TensorMap& tensors) {
  std::set<std::string_view> found;
  for (const auto& [name, tensor] : tensors.entries()) {
    const std::string_view module = experts_module_of(name);
    if (!module.empty() && !is_leftover(tensor)) found.insert(module);
  }
  std::vector<std::string> modules(found.begin(), found.end());
  sort_naturally(modules);
  return modules;
}

ExpertTensors::ExpertTensors(const std::string& module, const TensorMap& tensors, const ExpertFamily& family,
                             FusedMatrices fused)
    : list_(list_of_experts(module)), matrices_(&tensors) {
  std::vector<const StoredTensor*> own;
  for (const auto& [name, tensor] : tensors.under(module)) {
    if (experts_module_of(name) == module && !is_leftover(tensor)) own.push_back(&tensor);
  }
  check_in_language_model(*own.front());
  for (const StoredTensor* tensor : own) {
    if (!tensor->name.ends_with("bias")) stored_bytes_ += tensor->byte_count();
  }
  if (!ExpertMatrixName::of(parent_of(own.front()->name))) {
    views_ = std::make_shared<const TensorMap>(tensors.source(), unstack(module, own, family, fused));
    matrices_ = views_.get();
  }
  choose_projections(family);
  check_complete(family.mixture.experts);
}

LayerTensors ExpertTensors::matrix(std::int32_t expert, const std::string& projection) const {
  return {name_of(expert, projection), *matrices_};
}

std::string ExpertTensors::name_of(std::int32_t expert, std::string_view projection) const {
  return concat(list_, ".", expert, ".", projection);
}

void ExpertTensors::choose_projections(const ExpertFamily& family) {
  const auto is_stored = [&](std::string_view projection) {
    return !matrices_->under(name_of(0, projection)).empty();
  };
  projections_ = {std::string(gate_projection), std::string(up_projection), std::string(down_projection)};
  if (is_stored("w2")) projections_ = {"w1", "w3", "w2"};
  // Where the family's outputs alternate, nothing says whether those of such a matrix still do.
  const bool is_fused = is_stored(fused_projection) && family.stack_order != StackOrder::alternating;
  if (is_fused || !family.gate) projections_.erase(projections_.begin());
  if (is_fused && family.gate) projections_.front() = fused_projection;
}

void ExpertTensors::check_complete(std::int32_t experts) const {
  std::set<std::string, std::less<>> expected;
  for (std::int32_t expert = 0; expert < experts; ++expert) {
    for (const std::string& projection : projections_) expected.insert(name_of(expert, projection));
  }
  std::set<std::string_view> found;
  for (const auto& [name, tensor] : matrices_->under(list_)) {
    if (is_leftover(tensor) || experts_module_of(name).empty()) continue;
    const std::optional<ExpertMatrixName> matrix = ExpertMatrixName::of(parent_of(name));
    if (!matrix || std::ranges::count(projections_, matrix->projection) == 0)
      tensor.reject(ErrorCode::unsupported, "has no place in any supported layout of this model's experts");
    if (!expected.contains(parent_of(name)))
      tensor.reject(ErrorCode::invalid_file, concat("is of none of the config's ", experts, " experts"));
    found.insert(parent_of(name));
  }
  for (const std::string& name : expected) {
    if (!found.contains(name))
      fail(ErrorCode::invalid_file, shown(matrices_->source()), " lacks the matrix ", detail::quoted(name));
  }
}

}  // namespace garfish::detail
