#include "checkpoint/expert_names.hpp"

#include <array>
#include <utility>

#include "checkpoint/names.hpp"
#include "core/errors.hpp"

namespace garfish::detail {
namespace {

using Renaming = std::pair<std::string_view, std::string_view>;

constexpr std::string_view list_name = "experts";
/// Laguna's files have it beside the experts, but it is the router's.
constexpr std::string_view router_bias = "e_score_correction_bias";
constexpr std::string_view granite_module = "block_sparse_moe";

constexpr auto projections = std::to_array<Renaming>({
    {gate_projection, gate_projection},
    {up_projection, up_projection},
    {down_projection, down_projection},
    {fused_projection, fused_projection},
    {"w1", gate_projection},
    {"w3", up_projection},
    {"w2", down_projection},
    {"input_linear", fused_projection},
    {"output_linear", down_projection},
});

/// From a file's name for a parent to that of transformers.
constexpr auto parents =
    std::to_array<Renaming>({{".block_sparse_moe.", ".mlp."}, {".ffn.", ".mlp."}, {"backbone.", "model."}});

}  // namespace

std::string_view experts_module_of(std::string_view tensor) {
  const std::vector<std::string_view> parts = parts_of(tensor);
  for (std::size_t index = 0; index + 1 < parts.size(); ++index) {
    const std::string_view part = parts[index];
    const std::string_view next = parts[index + 1];
    if (next == router_bias) break;
    if (part == list_name || (part == granite_module && (next == "input_linear" || next == "output_linear")))
      return tensor.substr(0, part.data() + part.size() - tensor.data());
  }
  return {};
}

std::string list_of_experts(std::string_view module) {
  return last_part(module) == list_name ? std::string(module) : concat(module, ".", list_name);
}

std::optional<ExpertMatrixName> ExpertMatrixName::of(std::string_view layer) {
  const std::string_view expert = parent_of(layer);
  if (last_part(parent_of(expert)) != list_name || !is_number(last_part(expert))) return std::nullopt;
  return ExpertMatrixName{parent_of(expert), last_part(expert), last_part(layer)};
}

std::string_view usual_projection(std::string_view projection) {
  for (const auto& [spelling, usual] : projections) {
    if (spelling == projection) return usual;
  }
  return {};
}

std::vector<std::string> other_spellings(const ExpertMatrixName& matrix) {
  std::vector lists{std::string(matrix.list)};
  for (const auto& [stored, renamed] : parents) {
    if (const std::size_t place = matrix.list.find(stored); place != std::string_view::npos)
      lists.emplace_back(matrix.list).replace(place, stored.size(), renamed);
  }
  const std::string_view usual = usual_projection(matrix.projection);
  std::vector<std::string> names;
  for (const std::string& list : lists) {
    if (list != matrix.list) names.push_back(concat(list, ".", matrix.number, ".", matrix.projection));
    if (usual != matrix.projection) names.push_back(concat(list, ".", matrix.number, ".", usual));
  }
  return names;
}

}  // namespace garfish::detail
