#include "checkpoint/layer_naming.hpp"

#include <algorithm>
#include <array>

#include "checkpoint/expert_names.hpp"
#include "checkpoint/names.hpp"
#include "core/errors.hpp"

namespace garfish::detail {
namespace {

constexpr auto wrappers = std::to_array<std::string_view>({"model", "language_model", "backbone"});
constexpr auto usual_parents = std::to_array<std::string_view>(
    {"model.language_model.", "language_model.model.", "language_model.", "model.", ""});

void add_once(std::vector<std::string>& names, std::string name) {
  if (std::ranges::count(names, name) == 0) names.push_back(std::move(name));
}

/// Empty for a projection that servers do not join with another.
std::string_view joined_projection(std::string_view projection) {
  if (projection == gate_projection || projection == up_projection) return fused_projection;
  return projection == "q_proj" || projection == "k_proj" || projection == "v_proj" ? "qkv_proj" : "";
}

}  // namespace

std::string_view without_wrappers(std::string_view name) {
  for (const std::string_view part : parts_of(parent_of(name))) {
    if (std::ranges::count(wrappers, part) == 0) break;
    name.remove_prefix(part.size() + 1);
  }
  return name;
}

LayerNaming::LayerNaming(const Json& config)
    : is_multimodal_(config.first_of({"text_config", "vision_config", "audio_config"}).is_present() ||
                     config["model_type"].choice_or("").ends_with("_text")) {}

std::vector<std::string> LayerNaming::spellings(const std::string& layer) const {
  std::vector names{layer};
  if (const std::optional<ExpertMatrixName> matrix = ExpertMatrixName::of(layer)) {
    for (std::string& name : other_spellings(*matrix)) names.push_back(std::move(name));
  }
  // Other language models have their blocks under "model" everywhere.
  if (!is_multimodal_ && !layer.starts_with("backbone.") && !layer.starts_with("layers.")) return names;
  for (const std::string& name : std::vector(names)) {
    for (const std::string_view parent : usual_parents)
      add_once(names, std::string(parent).append(without_wrappers(name)));
  }
  return names;
}

std::vector<std::string> enclosing_names(const std::vector<std::string>& spellings) {
  std::vector<std::string> projections;
  std::vector<std::string> wholes;
  for (const std::string& name : spellings) {
    const std::optional<ExpertMatrixName> matrix = ExpertMatrixName::of(name);
    const std::string_view parent = matrix ? matrix->list : parent_of(name);
    const std::string_view projection = matrix ? usual_projection(matrix->projection) : last_part(name);
    if (matrix) add_once(projections, concat(parent, ".", projection));
    if (const std::string_view joined = joined_projection(projection); !joined.empty())
      add_once(projections, concat(parent, ".", joined));
    if (matrix) add_once(wholes, std::string(parent));
  }
  projections.insert(projections.end(), wholes.begin(), wholes.end());
  return projections;
}

}  // namespace garfish::detail
