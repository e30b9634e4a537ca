#include "checkpoint/unstacking.hpp"

#include <tuple>
#include <utility>

#include "checkpoint/expert_names.hpp"

namespace garfish::detail {

ExpertModules::ExpertModules(const StoredModel& model) {
  for (const std::string& module : model.expert_layers()) {
    try {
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
