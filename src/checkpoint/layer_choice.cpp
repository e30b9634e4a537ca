#include "checkpoint/layer_choice.hpp"

#include <algorithm>
#include <functional>
#include <numeric>
#include <set>
#include <utility>

#include "checkpoint/architecture.hpp"
#include "checkpoint/expert_names.hpp"
#include "checkpoint/layer_rule.hpp"
#include "checkpoint/names.hpp"
#include "checkpoint/patterns.hpp"
#include "checkpoint/tied_head.hpp"

namespace garfish::detail {
namespace {

using enum Verdict::Choice;

struct Candidate {
  LayerReport layer;
  Verdict verdict;
};

LayerReport report_of(const StoredTensor& tensor, const Conv1dLayers& conv1d) {
  LayerReport layer;
  layer.name = tensor.name.ends_with(".weight") ? parent_of(tensor.name) : tensor.name;
  layer.tensor = tensor.name;
  layer.bytes_before = layer.bytes_after = tensor.byte_count();
  layer.outputs = tensor.shape[0];
  layer.inputs =
      layer.bytes_before == 0 && tensor.shape.size() > 2
          ? 0
          : std::reduce(tensor.shape.begin() + 1, tensor.shape.end(), std::int64_t{1}, std::multiplies());
  layer.is_transposed = is_weight_matrix(tensor) && conv1d.has(layer.name);
  if (layer.is_transposed) std::swap(layer.outputs, layer.inputs);
  return layer;
}

std::vector<Candidate> candidates_in(const Json& config, const TensorMap& tensors,
                                     const std::vector<std::string>& unknown_experts) {
  const Conv1dLayers conv1d(config, tensors);
  const LayerRule rule(config, tensors);
  const std::set<std::string_view> unknown(unknown_experts.begin(), unknown_experts.end());
  const auto judge = [&](const StoredTensor& tensor, const std::string& layer) -> Verdict {
    if (unknown.contains(experts_module_of(tensor.name))) return {never, "experts of an unknown kind"};
    if (is_weight_matrix(tensor)) return rule.judge(layer);
    return {never, tensor.name.ends_with(".weight") ? "convolution or stack" : "not a layer's weight"};
  };
  std::vector<Candidate> candidates;
  for (const std::string& name : tensors.names()) {
    const StoredTensor& tensor = tensors.at(name);
    if (tensor.shape.size() < 2) continue;
    const LayerReport layer = report_of(tensor, conv1d);
    candidates.push_back({layer, judge(tensor, layer.name)});
  }
  if (const std::optional<TiedHead> head = find_tied_head(config, tensors)) {
    LayerReport layer = report_of(tensors.at(head->embedding), conv1d);
    layer.name = head->name;
    layer.bytes_before = layer.bytes_after = 0;
    candidates.push_back({layer, {by_name, "head"}});
  }
  return candidates;
}

/// A pattern that matches nothing is refused as a mistake, unless it names the head.
PatternList checked_patterns(const std::vector<std::string>& texts, const TensorMap& tensors,
                             const std::vector<Candidate>& candidates) {
  std::vector<Pattern> patterns(texts.size());
  std::ranges::transform(texts, patterns.begin(), Pattern::of_user);
  const PatternList list(patterns);
  std::set<std::string> modules{usual_head_name};
  for (const auto& [name, tensor] : tensors.entries()) modules.emplace(parent_of(name));
  for (const Candidate& candidate : candidates) modules.insert(candidate.layer.name);
  std::vector<bool> has_matched(texts.size());
  for (const std::string& module : modules) {
    for (const std::size_t place : list.matching(module)) has_matched[place] = true;
  }
  for (std::size_t place = 0; place < texts.size(); ++place) {
    require(has_matched[place], "the pattern ", detail::quoted(texts[place]),
            " matches no layer; use whole parts of a name, as in down_proj, layers.0 or ",
            "'*_proj', or 're:' and a regular expression");
  }
  return list;
}

/// The patterns that match a layer. Every head also answers to the usual name.
std::vector<std::size_t> matches_of(const PatternList& patterns, const Candidate& candidate) {
  if (candidate.verdict.choice != by_name) return patterns.matching(candidate.layer.name);
  return patterns.matching_any({usual_head_name, candidate.layer.name});
}

/// The patterns that match nothing but heads and their parts are those that name a head.
std::set<std::size_t> patterns_for_blocks(const PatternList& patterns,
                                          const std::vector<Candidate>& candidates) {
  std::set<std::size_t> places;
  for (const auto& [layer, verdict] : candidates) {
    if (verdict.choice != by_name && layer.name.find("head") == std::string::npos)
      std::ranges::copy(patterns.matching(layer.name), std::inserter(places, places.end()));
  }
  return places;
}

void apply_patterns(std::vector<Candidate>& candidates, const TensorMap& tensors,
                    const QuantizeModelOptions& options) {
  const PatternList included = checked_patterns(options.include, tensors, candidates);
  const PatternList skipped = checked_patterns(options.skip, tensors, candidates);
  const std::set<std::size_t> broad = patterns_for_blocks(included, candidates);
  std::vector<bool> has_effect(options.include.size());
  for (Candidate& candidate : candidates) {
    Verdict& verdict = candidate.verdict;
    if (verdict.choice == never) continue;
    std::vector<std::size_t> places = matches_of(included, candidate);
    if (verdict.choice == by_name)
      std::erase_if(places, [&](std::size_t place) { return broad.contains(place); });
    for (const std::size_t place : places) has_effect[place] = true;
    const bool is_skipped = !matches_of(skipped, candidate).empty();
    if (!places.empty()) verdict = {};
    if (is_skipped && verdict.choice == quantize) verdict = {on_request, "skipped"};
  }
  for (std::size_t place = 0; place < has_effect.size(); ++place) {
    require(
        has_effect[place], "the pattern ", detail::quoted(options.include[place]),
        " includes nothing that can be quantized: embeddings, routers, norms and convolutions stay dense, ",
        "and so does a tied head unless the model is a decoder of a usual form");
  }
}

void apply_names(std::vector<Candidate>& candidates, const TensorMap& tensors,
                 const std::map<std::string, Scheme>& schemes) {
  std::set<std::string_view> found;
  for (auto& [layer, verdict] : candidates) {
    if (schemes.contains(layer.name) && is_weight_matrix(tensors.at(layer.tensor))) {
      found.insert(layer.name);
      verdict = {};
    } else if (verdict.choice == quantize) {
      verdict = {on_request, "skipped"};
    }
  }
  for (const auto& [name, scheme] : schemes)
    require(found.contains(name), "the model has no layer ", detail::quoted(name), " that can be quantized");
}

}  // namespace

std::vector<LayerReport> choose_layers(const Json& config, const TensorMap& tensors,
                                       const std::vector<std::string>& unknown_experts,
                                       const QuantizeModelOptions& options) {
  std::vector<Candidate> candidates = candidates_in(config, tensors, unknown_experts);
  if (options.layer_schemes.empty()) {
    apply_patterns(candidates, tensors, options);
  } else {
    apply_names(candidates, tensors, options.layer_schemes);
  }
  std::vector<LayerReport> layers;
  for (auto& [layer, verdict] : candidates) {
    if (verdict.choice == quantize && is_head(layer.name)) check_may_untie(config, tensors, layer.name);
    const bool is_tied = layer.tensor != layer.name && parent_of(layer.tensor) != layer.name;
    if (is_tied && verdict.choice != quantize) continue;
    layer.note = verdict.reason;
    layers.push_back(std::move(layer));
  }
  return layers;
}

}  // namespace garfish::detail
