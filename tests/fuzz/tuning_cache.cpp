// An input that starts with a brace is a cache. Any other outlines the entry of one layer, in lines of
// "range TACTIC FIRST LAST NS UNTUNED_NS". The tactic is a digit, for one that the layer has, or a name.

#include <algorithm>

#include "devices/backends.hpp"
#include "harness.hpp"
#include "layer/layer_plan.hpp"
#include "outline.hpp"
#include "tuning/cache_format.hpp"

namespace garfish::fuzzing {
namespace {

void read_cache(std::string_view text) {
  const detail::CacheEntries entries = detail::parse_cache(text, "input");
  expect(detail::parse_cache(detail::format_cache(entries), "copy") == entries, "a cache survives saving");
}

/// It never runs, and so needs no weights.
Linear layer_with(const TuningCache& cache) {
  const LayerSpec spec{.scheme = {}, .outputs = 16, .inputs = 128};
  static const Buffer packed(spec.packed_size(), Device::cpu());
  return {spec, packed.bytes(), Device::cpu(), {.cache = cache}};
}

void use_entry(const std::vector<Array>& ranges) {
  static const Linear untuned = layer_with(TuningCache::in_memory());
  static const std::vector<Tactic> tactics = untuned.tactics(1);
  static const detail::TuningKey key{detail::describe_problem(untuned.spec(), {}),
                                     detail::backend_of(Device::cpu()).tactics().tuning_environment()};
  detail::Choices choices;
  for (const Array& range : ranges) {
    if (range.shape.size() != 4) continue;
    const bool is_known = range.type.size() == 1;
    const std::string& tactic = is_known ? tactics[range.type[0] % tactics.size()].name() : range.type;
    choices[range.shape[1]] = {range.shape[0], tactic, range.shape[2], range.shape[3]};
  }
  const std::string text = detail::format_cache({{key, choices}});
  read_cache(text);
  const Linear layer = layer_with(TuningCache::from_bytes(text));
  for (const auto& [last, choice] : choices) {
    const std::int64_t tokens = std::min(choice.first_tokens, last);
    expect(layer.with_tactic(layer.tactic(tokens)).workspace_size(tokens) <= layer.workspace_size(last),
           "a workspace serves every smaller call");
  }
}

}  // namespace

void fuzz(std::string_view input) {
  if (input.starts_with('{')) {
    read_cache(input);
  } else {
    use_entry(read_arrays(std::string(input)));
  }
}

}  // namespace garfish::fuzzing
