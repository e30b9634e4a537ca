#include "checkpoint/compressed_tensors_targets.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <set>
#include <tuple>

#include "checkpoint/architecture.hpp"
#include "checkpoint/expert_names.hpp"
#include "checkpoint/joined_layers.hpp"
#include "checkpoint/names.hpp"
#include "checkpoint/number_alternatives.hpp"
#include "checkpoint/patterns.hpp"
#include "checkpoint/tied_head.hpp"

namespace garfish::detail::compressed_tensors {
namespace {

constexpr std::string_view any_parents = R"((.*\.)?)";

/// The parents that readers add, drop or reorder, and that therefore tell no layer from another.
constexpr auto wrappers =
    std::to_array<std::string_view>({"model", "language_model", "text_model", "llm", "transformer",
                                     "base_model", "backbone", "bert", "roberta"});

bool is_wrapper(std::string_view part) {
  return std::ranges::count(wrappers, part) > 0;
}

std::string regex_escaped(std::string_view text) {
  std::string result;
  for (const char character : text) {
    if (std::string_view(R"(\.^$|?*+()[]{})").find(character) != std::string_view::npos) result += '\\';
    result += character;
  }
  return result;
}

/// A regular expression for these texts, with `separator` between them.
template <class Texts>
std::string join_escaped(const Texts& texts, std::string_view separator) {
  std::string result;
  for (const auto& text : texts)
    result += concat(&text == &*std::begin(texts) ? "" : separator, regex_escaped(text));
  return result;
}

using Landmarks = std::set<std::string_view>;

/// A name such as "vision_tower.encoder.layers.3.mlp.fc1", taken apart at its first number.
struct Place {
  explicit Place(std::string_view name) {
    const std::vector<std::string_view> parts = parts_of(name);
    // An expert's number is no block's.
    const auto end = ExpertMatrixName::of(name) ? parts.end() - 2 : parts.end();
    const auto at_number = std::find_if(parts.begin(), end, is_number);
    if (at_number == end) {
      const auto own = std::ranges::find_if_not(parts.begin(), parts.end() - 1, is_wrapper);
      rest = name.substr(own->data() - name.data());
      return;
    }
    number = *at_number;
    rest = name.substr(number.data() + number.size() - name.data());
    if (at_number == parts.begin()) return;
    list = *(at_number - 1);
    std::ranges::remove_copy_if(parts.begin(), at_number - 1, std::inserter(landmarks, landmarks.end()),
                                is_wrapper);
  }

  Landmarks landmarks;      ///< The list's parents, but for wrappers: "vision_tower" and "encoder".
  std::string_view list;    ///< "layers"
  std::string_view number;  ///< "3". Empty outside of any list.
  std::string_view rest;    ///< ".mlp.fc1". Outside of any list, the name without the wrappers at its start.
};

/// Lookaheads that fit the parents of one list, and not those of other lists of the same name.
std::string telling_apart(const Landmarks& own, const std::set<Landmarks>& all) {
  const auto only_in = [](const Landmarks& having, const Landmarks& lacking) {
    std::vector<std::string_view> parts;
    std::ranges::set_difference(having, lacking, std::back_inserter(parts));
    return parts;
  };
  std::set<std::string> lookaheads;
  for (const Landmarks& other : all) {
    if (other == own) continue;
    const bool has_own = !only_in(own, other).empty();
    lookaheads.insert(concat(has_own ? "(?=" : "(?!", any_parents, "(",
                             join_escaped(has_own ? only_in(own, other) : only_in(other, own), "|"),
                             R"()\.))"));
  }
  std::string result;
  for (const std::string& lookahead : lookaheads) result += lookahead;
  return result;
}

/// A layer of the file, or one that servers make by joining such layers.
struct Module {
  std::string name;
  std::size_t list;  ///< The place of its scheme, or the number of schemes if it is dense.
};

/// A module's experts are alike, so the first stands for all.
bool is_of_later_expert(std::string_view layer) {
  const std::optional<ExpertMatrixName> matrix = ExpertMatrixName::of(layer);
  return matrix && matrix->number != "0";
}

/// For the end of a layer's name. Where that is an expert's matrix, it takes any expert.
std::string regex_for_end(std::string_view end) {
  const std::optional<ExpertMatrixName> matrix = ExpertMatrixName::of(end);
  if (!matrix) return regex_escaped(end) + "$";
  return concat(regex_escaped(matrix->list), R"(\.[0-9]+\.)", regex_escaped(matrix->projection), "$");
}

std::vector<Module> modules_of(const std::vector<LayerReport>& layers, const std::vector<Scheme>& schemes) {
  const auto list_of = [&](const LayerReport& layer) -> std::size_t {
    return layer.scheme ? std::ranges::find(schemes, *layer.scheme) - schemes.begin() : schemes.size();
  };
  std::vector<Module> modules;
  for (const LayerReport& layer : layers) {
    if (is_embedding(layer.name) || is_norm(layer.name) || is_of_later_expert(layer.name)) continue;
    modules.push_back({layer.name, list_of(layer)});
    if (const std::optional<ExpertMatrixName> matrix = ExpertMatrixName::of(layer.name)) {
      for (const std::string& name : other_spellings(*matrix)) modules.push_back({name, list_of(layer)});
    }
  }
  // One whose members differ stays out of every list, so that a server refuses it rather than misreads it.
  for (const JoinedLayer& joined : joined_layers(layers)) {
    if (is_of_later_expert(joined.names.front())) continue;
    const std::size_t list = list_of(layers[joined.members.front()]);
    if (std::ranges::all_of(joined.members,
                            [&](std::size_t member) { return list_of(layers[member]) == list; })) {
      for (const std::string& name : joined.names) modules.push_back({name, list});
    }
  }
  return modules;
}

/// Regular expressions for each list.
std::vector<std::set<std::string>> regexes_for(const std::vector<Module>& modules, std::size_t dense_list) {
  std::set<std::string_view> in_quantized_names;
  std::map<std::string_view, std::set<Landmarks>> lists_by_name;
  for (const Module& module : modules) {
    if (module.list != dense_list)
      std::ranges::copy(parts_of(module.name), std::inserter(in_quantized_names, in_quantized_names.end()));
    if (const Place place(module.name); !place.number.empty())
      lists_by_name[place.list].insert(place.landmarks);
  }

  std::vector<std::set<std::string>> regexes(dense_list + 1);
  std::map<std::tuple<std::size_t, Landmarks, std::string_view, std::string_view>, NumberAlternatives> blocks;
  for (const Module& module : modules) {
    const std::vector<std::string_view> parts = parts_of(module.name);
    const std::string_view top = *std::ranges::find_if_not(parts.begin(), parts.end() - 1, is_wrapper);
    const Place place(module.name);
    if (!in_quantized_names.contains(top) && !is_number(top)) {
      // A tower or a head that is all dense is ignored whole, whatever a server calls the layers in it.
      regexes[module.list].insert(concat(any_parents, regex_escaped(top), R"((\.|$))"));
    } else if (place.number.empty()) {
      regexes[module.list].insert(
          concat("((", join_escaped(wrappers, "|"), R"()\.)*)", regex_for_end(place.rest)));
    } else {
      blocks[{module.list, place.landmarks, place.list, place.rest}].add(std::string(place.number));
    }
  }
  for (const auto& [key, alternatives] : blocks) {
    const auto& [index, landmarks, list, rest] = key;
    const std::string start = concat(telling_apart(landmarks, lists_by_name[list]),
                                     list.empty() ? "" : concat(any_parents, regex_escaped(list), R"(\.)"));
    for (const std::string& numbers : alternatives.lists())
      regexes[index].insert(concat(start, "(", numbers, ")", regex_for_end(rest)));
  }
  return regexes;
}

void check_unambiguous(const std::vector<Module>& modules,
                       const std::vector<std::set<std::string>>& regexes) {
  std::vector<Pattern> patterns;
  std::vector<std::size_t> lists;
  for (std::size_t list = 0; list < regexes.size(); ++list) {
    for (const std::string& regex : regexes[list]) patterns.push_back({regex});
    lists.resize(patterns.size(), list);
  }
  const PatternList all(patterns);
  for (const Module& module : modules) {
    const std::vector<std::size_t> places = all.matching(module.name);
    if (!places.empty() &&
        std::ranges::all_of(places, [&](std::size_t place) { return lists[place] == module.list; }))
      continue;
    fail(ErrorCode::unsupported, "readers rename the parents of layers, and could then not tell ",
         detail::quoted(module.name), " from a layer of the same name under other parents; ",
         "quantize both alike, or neither (--include, --skip)");
  }
}

}  // namespace

TargetLists target_lists(const std::vector<LayerReport>& layers, const std::vector<Scheme>& schemes) {
  const std::vector<Module> modules = modules_of(layers, schemes);
  const std::vector<std::set<std::string>> regexes = regexes_for(modules, schemes.size());
  check_unambiguous(modules, regexes);
  TargetLists lists{.targets = std::vector<std::vector<std::string>>(schemes.size()), .ignore = {}};
  if (std::ranges::none_of(layers, is_quantized_head)) lists.ignore.emplace_back(usual_head_name);
  for (std::size_t list = 0; list < regexes.size(); ++list) {
    for (const std::string& regex : regexes[list])
      (list < schemes.size() ? lists.targets[list] : lists.ignore).push_back(concat(regex_marker, regex));
  }
  return lists;
}

}  // namespace garfish::detail::compressed_tensors
