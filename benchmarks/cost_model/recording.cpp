#include "recording.hpp"

#include <fstream>
#include <map>
#include <nlohmann/json.hpp>

#include "core/errors.hpp"

namespace garfish::costs {

using detail::gpu::CostModel;
using detail::gpu::KernelTactic;
using nlohmann::json;

std::shared_ptr<const Layer> layer_on(const detail::gpu::GpuProperties& gpu, const Clusters& clusters_at_once,
                                      const Case& kind, std::int64_t outputs, std::int64_t inputs) try {
  Layer layer{kind, gpu, detail::PackedLayout(kind.spec(outputs, inputs)), {}};
  std::vector<detail::gpu::LoadedKernel> kernels;
  for (const detail::gpu::Kernel& kernel :
       find_kernels(layer.layout, target_of(gpu, {.portable = kind.portable}), detail::gpu::Family::linear))
    kernels.push_back({kernel, kernel.has_tma ? clusters_at_once : Clusters{0, gpu.multiprocessors}});
  layer.tactics = list_kernel_tactics(gpu, layer.layout, kernels, /*batch_invariant=*/false);
  return std::make_shared<const Layer>(std::move(layer));
} catch (const Error& error) {
  if (error.code() != ErrorCode::unavailable) throw;
  return nullptr;
}

double Problem::estimate_us(const Timed& timed, const Costs& costs) const {
  const CostModel model{layer->layout, layer->gpu, costs};
  if (timed.tactic != nullptr) return model.kernel_us(*timed.tactic, tokens);
  return layer->kind.portable ? model.expanded_us(tokens, /*stores_y=*/true) : model.cublas_us(tokens);
}

const Timed& Problem::choice(const Costs& costs) const {
  return *std::ranges::min_element(times, {}, [&](const Timed& timed) { return estimate_us(timed, costs); });
}

const Timed& Problem::fastest() const {
  return *std::ranges::min_element(times, {}, &Timed::us);
}

bool Problem::prefers_untimed(const Costs& costs) const {
  const double chosen_us = estimate_us(choice(costs), costs);
  return std::ranges::any_of(layer->tactics, [&](const KernelTactic& tactic) {
    return CostModel{layer->layout, layer->gpu, costs}.kernel_us(tactic, tokens) < chosen_us;
  });
}

std::string Problem::description() const {
  const LayerSpec& spec = layer->layout.spec;
  return detail::concat(layer->gpu.name, ", ", layer->kind.name, ", ", spec.outputs, "x", spec.inputs,
                        ", M = ", tokens);
}

std::vector<Problem> read_recording(const std::filesystem::path& path) {
  const json recording = json::parse(std::ifstream(path));
  const std::vector<std::string> names = recording.at("tactics");
  const json& card = recording.at("gpu");
  const detail::gpu::GpuProperties gpu{
      .name = card.at("name"),
      .capability = card.at("capability"),
      .multiprocessors = card.at("multiprocessors"),
      .shared_bytes_per_multiprocessor = card.at("shared_bytes_per_multiprocessor"),
      .shared_bytes_per_block = card.at("shared_bytes_per_block"),
      .bytes_per_us = card.at("bytes_per_us")};
  std::vector<Problem> problems;
  std::shared_ptr<const Layer> layer;
  std::map<std::string, const KernelTactic*> tactics;
  for (const json& entry : recording.at("problems")) {
    const auto* kind = std::ranges::find(cases(), entry.at("case").get<std::string>(), &Case::name);
    detail::require(kind != cases().end(), "unknown case ", entry.at("case").dump());
    const LayerSpec spec = kind->spec(entry.at("n"), entry.at("k"));
    if (!layer || &layer->kind != kind || layer->layout.spec != spec) {
      layer = layer_on(gpu, card.at("clusters_at_once"), *kind, spec.outputs, spec.inputs);
      if (!layer) continue;
      tactics.clear();
      for (const KernelTactic& tactic : layer->tactics) tactics[tactic.name()] = &tactic;
    }
    Problem problem{layer, entry.at("m"), {}};
    for (const json& pair : entry.at("times")) {
      const std::string& name = names.at(pair.at(0));
      const double us = pair.at(1);
      if (tactics.contains(name))
        problem.times.push_back({name, tactics.at(name), us * tactics.at(name)->slowdown_in_models()});
      if (uses_cublas(name)) problem.times.push_back({name, nullptr, us});
    }
    if (!problem.times.empty()) problems.push_back(std::move(problem));
  }
  return problems;
}

}  // namespace garfish::costs
