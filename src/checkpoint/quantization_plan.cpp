#include "checkpoint/quantization_plan.hpp"

#include <algorithm>
#include <map>
#include <numeric>

#include "checkpoint/expert_names.hpp"
#include "checkpoint/joined_layers.hpp"
#include "files/file.hpp"
#include "formats/input_rounding.hpp"
#include "weights/view.hpp"

namespace garfish::detail {
namespace {

constexpr std::int32_t smallest_group = 16;
constexpr const char* both_sizes = "the inputs of every projection";

/// What divides the sizes of all the layers that must get one scheme.
struct Divisors {
  std::int64_t outputs = 0;
  std::int64_t inputs = 0;
};

/// Returns a note on any change.
std::string fit_fp8_weights(Scheme& scheme, const LayerReport& layer, Divisors divisors) {
  const auto fits = [&](std::int64_t outputs, std::int64_t inputs) {
    return inputs % scheme.group_size == 0 && outputs % scheme.group_outputs == 0;
  };
  const bool is_expert = ExpertMatrixName::of(layer.name).has_value();
  if (is_expert && scheme.input_rounding == InputRounding::fp8_static) {
    if (scheme.group_outputs == Scheme::all_outputs) return "";
    scheme.group_size = Scheme::whole_row;
    scheme.group_outputs = Scheme::all_outputs;
    return "a scale for the tensor, as vLLM takes no other for experts with static activations";
  }
  std::string reason;
  if (scheme.group_size != Scheme::whole_row && !fits(divisors.outputs, divisors.inputs)) {
    reason = concat(scheme.group_outputs, " x ", scheme.group_size, " does not divide ",
                    fits(layer.outputs, layer.inputs) ? "a layer that servers join with it" : "the layer");
  } else if (scheme.group_outputs == Scheme::all_outputs && is_expert) {
    reason = "vLLM takes no scale per tensor for experts with dynamic activations";
  }
  if (reason.empty()) return "";
  scheme.group_size = Scheme::whole_row;
  scheme.group_outputs = 1;
  return "a scale per output, as " + reason;
}

/// Readers of the format take the group size to be inputs / groups, so no group or block may be short.
void fit_scheme(LayerReport& layer, Scheme scheme, Divisors divisors) {
  const std::int32_t wanted = scheme.group_size;
  if (scheme.weight_type == WeightType::fp8) {
    layer.note = fit_fp8_weights(scheme, layer, divisors);
  } else if (wanted != Scheme::whole_row && divisors.inputs % wanted != 0) {
    const bool is_alone = divisors.inputs == layer.inputs;
    if (divisors.inputs % smallest_group != 0 || !has_integer_codes(scheme)) {
      layer.note = concat("no group size divides ", is_alone ? concat(layer.inputs, " inputs") : both_sizes);
      return;
    }
    while (divisors.inputs % scheme.group_size != 0) scheme.group_size /= 2;
    layer.note = concat("group ", scheme.group_size, ", as ", wanted, " does not divide ",
                        is_alone ? concat(layer.inputs) : both_sizes);
  }
  // Servers scale activations per token wherever weights have a scale per output.
  const bool has_lost_groups = wanted != Scheme::whole_row && scheme.group_size == Scheme::whole_row;
  if (has_fp8_groups(scheme.input_rounding) && (has_lost_groups || divisors.inputs % fp8_group_inputs != 0)) {
    scheme.input_rounding = InputRounding::fp8_per_token;
    layer.note += concat(layer.note.empty() ? "" : "; ", "activations scaled per token");
  }
  concerning(concat("layer ", detail::quoted(layer.name)),
             [&] { check_layer(scheme, layer.outputs, layer.inputs); });
  layer.scheme = scheme;
}

/// The places of the layers to quantize, in sets that must get one scheme: those that a server might join,
/// and all the matrices of a module of experts.
std::vector<std::vector<std::size_t>> sets_with_one_scheme(const std::vector<LayerReport>& layers) {
  std::vector<std::vector<std::size_t>> sets;
  std::map<std::string_view, std::size_t> sets_of_modules;
  for (std::vector<std::size_t>& set : joinable_sets(layers)) {
    const std::string_view module = experts_module_of(layers[set.front()].name);
    const std::size_t index =
        module.empty() ? sets.size() : sets_of_modules.try_emplace(module, sets.size()).first->second;
    if (index == sets.size()) sets.emplace_back();
    std::ranges::copy_if(set, std::back_inserter(sets[index]),
                         [&](std::size_t place) { return layers[place].note.empty(); });
  }
  return sets;
}

/// Garfish needs each module's gates and up projections alike, and its down projections. vLLM needs all
/// alike.
void check_experts_alike(const std::vector<LayerReport>& layers) {
  std::map<std::pair<std::string_view, bool>, const LayerReport*> firsts;
  bool has_warned = false;
  for (const LayerReport& layer : layers) {
    const std::optional<ExpertMatrixName> matrix = ExpertMatrixName::of(layer.name);
    if (!matrix) continue;
    const bool is_down = usual_projection(matrix->projection) == down_projection;
    const LayerReport& first = *firsts.try_emplace({matrix->list, is_down}, &layer).first->second;
    require(first.scheme == layer.scheme, "of ", detail::quoted(first.name), " and ",
            detail::quoted(layer.name),
            " only one would be quantized, and no reader runs such experts; skip both or neither");
    const auto other = firsts.find({matrix->list, !is_down});
    if (has_warned || other == firsts.end() || other->second->scheme == layer.scheme) continue;
    warn(concat("vLLM will refuse this checkpoint: only some projections of ", detail::quoted(matrix->list),
                " are quantized. Garfish loads it; to serve it, skip all or none"));
    has_warned = true;
  }
}

void warn_of_split_families(const std::vector<LayerReport>& layers) {
  for (const JoinedLayer& joined : joined_layers(layers)) {
    const auto is_quantized = [&](std::size_t place) { return layers[place].scheme.has_value(); };
    const auto dense = std::ranges::find_if_not(joined.members, is_quantized);
    const auto quantized = std::ranges::find_if(joined.members, is_quantized);
    if (dense == joined.members.end() || quantized == joined.members.end()) continue;
    warn(concat("vLLM and SGLang will refuse this checkpoint: they join ",
                detail::quoted(layers[*dense].name), ", which stays dense, and ",
                detail::quoted(layers[*quantized].name),
                " into one layer. Garfish and transformers load it; to serve it, skip both or neither"));
    return;
  }
}

void fit_schemes(std::vector<LayerReport>& layers, const Scheme& scheme) {
  for (const std::vector<std::size_t>& set : sets_with_one_scheme(layers)) {
    Divisors divisors;
    for (const std::size_t place : set)
      divisors = {std::gcd(divisors.outputs, layers[place].outputs),
                  std::gcd(divisors.inputs, layers[place].inputs)};
    for (const std::size_t place : set) fit_scheme(layers[place], scheme, divisors);
  }
}

void make_experts_symmetric(std::vector<LayerReport>& layers) {
  for (LayerReport& layer : layers) {
    if (!layer.scheme || layer.scheme->zero_kind == ZeroKind::symmetric || !ExpertMatrixName::of(layer.name))
      continue;
    layer.scheme->zero_kind = ZeroKind::symmetric;
    layer.note += concat(layer.note.empty() ? "" : "; ", "symmetric, as experts are by default");
  }
}

void impose_scheme(LayerReport& layer, const Scheme& scheme) {
  concerning(concat("layer ", detail::quoted(layer.name)), [&] {
    check_layer(scheme, layer.outputs, layer.inputs);
    require((scheme.group_size == Scheme::whole_row || layer.inputs % scheme.group_size == 0) &&
                (scheme.group_outputs <= 1 || layer.outputs % scheme.group_outputs == 0) &&
                (!has_fp8_groups(scheme.input_rounding) || layer.inputs % fp8_group_inputs == 0),
            "a checkpoint cannot hold it, as the groups of ", scheme.description(), " do not divide ",
            layer.outputs, " x ", layer.inputs);
  });
  layer.scheme = scheme;
}

[[noreturn]] void fail_with_nothing(const std::vector<LayerReport>& layers) {
  require(!layers.empty(), "there is nothing to quantize: the model has no 2-D tensors");
  fail(ErrorCode::invalid_argument, "there is nothing to quantize: every layer would stay dense, such as ",
       detail::quoted(layers.back().name), " (", layers.back().note,
       "); --include takes any layer that you know to be linear");
}

}  // namespace

std::vector<LayerReport> plan_quantization(std::vector<LayerReport> layers,
                                           const QuantizeModelOptions& options) {
  if (options.layer_schemes.empty()) fit_schemes(layers, options.scheme);
  if (options.symmetric_experts) make_experts_symmetric(layers);
  for (LayerReport& layer : layers) {
    if (const auto given = options.layer_schemes.find(layer.name); given != options.layer_schemes.end())
      impose_scheme(layer, given->second);
  }
  if (std::ranges::none_of(layers, [](const LayerReport& layer) { return layer.scheme.has_value(); }))
    fail_with_nothing(layers);
  check_experts_alike(layers);
  warn_of_split_families(layers);
  return layers;
}

}  // namespace garfish::detail
