#include "checkpoint/unstacking.hpp"

#include <tuple>
#include <utility>

#include "checkpoint/expert_names.hpp"

namespace garfish::detail {
namespace {

/// About as many as one safetensors header holds, at 240 to 500 bytes each. The writer checks the header's
/// exact size, but only once every matrix has been planned, which takes seconds.
constexpr std::int64_t most_matrices = 250'000;

void check_matrix_count(std::int64_t modules, const ExpertFamily& family) {
  const std::int64_t matrices = modules * family.mixture.experts * (family.gate ? 3 : 2);
  require(matrices <= most_matrices, modules, " layers of ", family.mixture.experts, " experts have ",
          matrices, " matrices, and a model to quantize may have at most ", most_matrices);
}

}  // namespace

ExpertModules::ExpertModules(const StoredModel& model) {
  for (const std::string& module : model.expert_layers()) {
    try {
      const ExpertFamily family = ExpertFamily::of(model.config());
      check_matrix_count(std::ssize(model.expert_layers()), family);
      // Opening the written checkpoint will split each stack into gate and up, even one that was only copied.
      // If that cannot be done, fail now.
      std::ignore = ExpertTensors(module, model.tensors(), family, FusedMatrices::split);
      std::ignore = model.import_experts(module, nullptr, true);
      known.push_back(module);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::unsupported) throw;
      if (unknown.empty()) warn(concat("experts stay dense, since ", error.what()));
      unknown.push_back(module);
    }
  }
}

TensorMap with_experts_unstacked(const StoredModel& model, const std::vector<std::string>& modules) {
  TensorMap::Entries entries = model.tensors().entries();
  for (const std::string& module : modules) {
    const ExpertFamily family = model.import_experts(module, nullptr, true).family;
    const ExpertTensors experts(module, model.tensors(), family, FusedMatrices::split);
    if (experts.views() == nullptr) continue;
    for (const auto& [name, stack] : model.tensors().under(module)) {
      if (experts_module_of(name) == module) entries.erase(name);
    }
    for (const auto& [name, view] : experts.views()->entries())
      entries.insert_or_assign(name, view).first->second.name = name;
  }
  return {model.tensors().source(), std::move(entries)};
}

}  // namespace garfish::detail
