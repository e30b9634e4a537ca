#include "checkpoint/joined_layers.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <string_view>
#include <utility>

#include "checkpoint/names.hpp"
#include "core/errors.hpp"

namespace garfish::detail {
namespace {

/// The ends of names, of which unused ones are empty.
struct Family {
  std::array<std::string_view, 3> members;
  std::array<std::string_view, 3> joined;
};

/// As vLLM 0.36 and SGLang 1.0 have them.
constexpr auto families = std::to_array<Family>({
    {{"q_proj", "k_proj", "v_proj"}, {"qkv_proj"}},
    {{"k_proj", "v_proj"}, {"kv_proj"}},
    {{"gate_proj", "up_proj"}, {"gate_up_proj"}},
    {{"w1", "w3"}, {"gate_up_proj", "w13"}},
    {{"self.query", "self.key", "self.value"}, {"self.qkv_proj", "output.qkv_proj"}},
    {{"q_a_proj", "kv_a_proj_with_mqa"}, {"fused_qkv_a_proj", "fused_qkv_a_proj_with_mqa"}},
    {{"in_proj_qkv", "in_proj_z"}, {"in_proj_qkvz"}},
    {{"in_proj_b", "in_proj_a"}, {"in_proj_ba"}},
});

/// An output projection takes what the other layers of its block have computed, so no server joins it with
/// them.
bool is_output_projection(std::string_view layer) {
  constexpr auto names = std::to_array<std::string_view>(
      {"o", "o_proj", "out_proj", "dense", "down_proj", "fc2", "w2", "wo", "output_linear"});
  return std::ranges::count(names, last_part(layer)) > 0;
}

using Places = std::map<std::string_view, std::size_t>;

/// `first` is the family's first member in one block.
JoinedLayer join(const Family& family, const LayerReport& first, const std::vector<LayerReport>& layers,
                 const Places& places) {
  const std::string stem = first.name.substr(0, first.name.size() - family.members[0].size());
  JoinedLayer joined;
  for (const std::string_view member : family.members) {
    const auto found = places.find(concat(stem, member));
    if (found != places.end() && layers[found->second].inputs == first.inputs)
      joined.members.push_back(found->second);
  }
  for (const std::string_view name : family.joined) {
    if (!name.empty() && !places.contains(concat(stem, name))) joined.names.push_back(concat(stem, name));
  }
  return joined;
}

}  // namespace

std::vector<JoinedLayer> joined_layers(const std::vector<LayerReport>& layers) {
  Places places;
  for (std::size_t place = 0; place < layers.size(); ++place) places[layers[place].name] = place;
  std::vector<JoinedLayer> result;
  for (const LayerReport& first : layers) {
    for (const Family& family : families) {
      if (!first.name.ends_with(concat(".", family.members[0]))) continue;
      JoinedLayer joined = join(family, first, layers, places);
      if (joined.members.size() > 1 && !joined.names.empty()) result.push_back(std::move(joined));
    }
  }
  return result;
}

std::vector<std::vector<std::size_t>> joinable_sets(const std::vector<LayerReport>& layers) {
  std::map<std::pair<std::string_view, std::int64_t>, std::size_t> sets_of_siblings;
  std::vector<std::vector<std::size_t>> sets;
  for (std::size_t place = 0; place < layers.size(); ++place) {
    const LayerReport& layer = layers[place];
    std::size_t set = sets.size();
    if (!is_output_projection(layer.name))
      set = sets_of_siblings.try_emplace({parent_of(layer.name), layer.inputs}, set).first->second;
    if (set == sets.size()) sets.emplace_back();
    sets[set].push_back(place);
  }
  return sets;
}

}  // namespace garfish::detail
