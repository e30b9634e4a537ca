#include "checkpoint/layer_naming.hpp"

#include <algorithm>
#include <array>
#include <set>
#include <utility>

#include "checkpoint/architecture.hpp"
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

/// Each projection that servers join with others, and their name for the result.
constexpr auto joined_projections = std::to_array<std::pair<std::string_view, std::string_view>>({
    {gate_projection, fused_projection},
    {up_projection, fused_projection},
    {"q_proj", "qkv_proj"},
    {"k_proj", "qkv_proj"},
    {"v_proj", "qkv_proj"},
});

}  // namespace

std::string_view without_wrappers(std::string_view name) {
  for (const std::string_view part : parts_of(parent_of(name))) {
    if (std::ranges::count(wrappers, part) == 0) break;
    name.remove_prefix(part.size() + 1);
  }
  return name;
}

LayerNaming::LayerNaming(const Json& config)
    : has_towers_(config.first_of({"text_config", "vision_config", "audio_config"}).is_present()),
      is_from_multimodal_(config["model_type"].choice_or("").ends_with("_text")) {}

std::vector<std::string> LayerNaming::spellings(const std::string& layer) const {
  std::vector names{layer};
  if (const std::optional<ExpertMatrixName> matrix = ExpertMatrixName::of(layer)) {
    for (std::string& name : other_spellings(*matrix)) names.push_back(std::move(name));
  }
  for (const std::string& name : std::vector(names)) {
    const std::string rest(without_wrappers(name));
    const bool is_in_blocks = rest.starts_with("layers.");
    if (is_head(rest)) {
      add_once(names, rest);
    } else if (has_towers_ || is_from_multimodal_) {
      const bool is_of_language_model = is_in_blocks || name.find("language_model.") != std::string::npos;
      add_once(names, (is_of_language_model ? "model.language_model." : "model.") + rest);
    }
    if (is_in_blocks && !has_towers_) add_once(names, "model." + rest);
  }
  return names;
}

std::vector<std::string> under_any_parent(const std::vector<std::string>& spellings) {
  std::vector<std::string> names = spellings;
  for (const std::string& name : spellings) {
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
    for (const auto& [member, joined] : joined_projections) {
      if (member == projection) add_once(projections, concat(parent, ".", joined));
    }
    if (matrix) add_once(wholes, std::string(parent));
  }
  projections.insert(projections.end(), wholes.begin(), wholes.end());
  return projections;
}

std::vector<std::size_t> matching_enclosing(const PatternList& patterns,
                                            const std::vector<std::string>& spellings) {
  std::set<std::size_t> places;
  for (const std::string& name : enclosing_names(spellings)) {
    std::vector<std::size_t> matches = patterns.matching(name);
    for (const auto& [member, joined] : joined_projections) {
      if (matches.empty() || joined != last_part(name)) continue;
      for (const std::size_t place : patterns.matching(concat(parent_of(name), ".", member)))
        std::erase(matches, place);
    }
    places.insert(matches.begin(), matches.end());
  }
  return {places.begin(), places.end()};
}

}  // namespace garfish::detail
