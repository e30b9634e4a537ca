#include "engine_layer.hpp"

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "garfish/tuning.hpp"

namespace garfish::tensorrt {
namespace {

/// The token counts of a profile, up to the tuner's default limit.
std::vector<std::int64_t> token_counts(std::int64_t least, std::int64_t most) {
  const std::int64_t last = std::clamp<std::int64_t>(most, 1, TuneOptions{}.max_tokens);
  const std::int64_t first = std::clamp<std::int64_t>(least, 1, last);
  std::vector<std::int64_t> counts(last - first + 1);
  std::iota(counts.begin(), counts.end(), first);
  return counts;
}

}  // namespace

bool EngineLayer::define(const LayerSpec& spec, std::size_t scratch_size) {
  const std::scoped_lock lock(mutex_);
  if (layer_) return layer_->spec() == spec;
  layer_ = make_layer(spec, tactics_);
  scratch_size_ = scratch_size;
  return true;
}

bool EngineLayer::is_defined() const {
  const std::scoped_lock lock(mutex_);
  return layer_.has_value();
}

LayerSpec EngineLayer::spec() const {
  const std::scoped_lock lock(mutex_);
  return layer().spec();
}

void EngineLayer::tune(std::int64_t least_tokens, std::int64_t most_tokens, double seconds) {
  if (seconds == 0) return;
  // One for the process, so that a model's many layers of one kind are timed once.
  static const TuningCache found = TuningCache::in_memory();
  const std::scoped_lock lock(mutex_);
  try {
    garfish::tune(layer().spec(), host_.device, {.cache = found},
                  {.budget_seconds = seconds, .tokens = token_counts(least_tokens, most_tokens)});
  } catch (const Error& error) {
    if (error.code() != ErrorCode::out_of_memory) throw;
    host_.warn(std::string("tuning stopped early: ") + error.what());
  }
  std::string tactics = found.to_bytes();
  if (tactics == tactics_) return;
  Linear tuned = make_layer(layer().spec(), tactics);
  if (!fits(tuned)) {
    host_.warn(
        "a profile stays untuned, as its tactics need more workspace than an earlier profile has; list the "
        "profiles with fewer tokens first");
    return;
  }
  layer_ = std::move(tuned);
  tactics_ = std::move(tactics);
}

void EngineLayer::reserve(std::int64_t tokens) {
  const std::scoped_lock lock(mutex_);
  reserved_.emplace(tokens, needed(layer(), tokens));
}

std::size_t EngineLayer::workspace_size(std::int64_t tokens) {
  const std::scoped_lock lock(mutex_);
  auto profile = reserved_.lower_bound(tokens);
  if (profile == reserved_.end()) profile = reserved_.emplace(tokens, needed(layer(), tokens)).first;
  return profile->second;
}

Fields EngineLayer::save() const {
  const std::scoped_lock lock(mutex_);
  const LayerSpec& spec = layer().spec();
  std::vector<std::int64_t> pairs;
  for (const auto& [tokens, size] : reserved_)
    pairs.insert(pairs.end(), {tokens, static_cast<std::int64_t>(size)});
  return Fields(std::array{Field{"outputs", FieldType::int64, &spec.outputs, 1},
                           Field{"inputs", FieldType::int64, &spec.inputs, 1},
                           Field{"reserved", FieldType::int64, pairs.data(), std::ssize(pairs)},
                           Field::text("tactics", tactics_)});
}

void EngineLayer::load(const LayerSpec& spec, std::size_t scratch_size, const Fields& saved) {
  const std::scoped_lock lock(mutex_);
  const std::span pairs = saved.int64s("reserved");
  require(pairs.size() % 2 == 0 && std::ranges::min(pairs) >= 0, "the saved workspace sizes are damaged");
  for (std::size_t index = 0; index < pairs.size(); index += 2)
    reserved_.emplace(pairs[index], pairs[index + 1]);
  if (saved.has("tactics")) tactics_ = saved.text("tactics");
  layer_ = make_layer(spec, tactics_);
  scratch_size_ = scratch_size;
  if (fits(layer())) return;

  for (const auto& [tokens, size] : reserved_) {
    if (const auto substitute = substitute_for(tokens, size)) substitutes_.emplace(tokens, *substitute);
  }
  needs_own_workspace_ = substitutes_.size() < reserved_.size();
  if (needs_own_workspace_) substitutes_.clear();
  host_.warn(std::string("a layer needs more workspace here than where the engine was built, and ") +
             (needs_own_workspace_ ? "allocates its own" : "takes slower tactics; build the engine again"));
}

std::size_t EngineLayer::own_workspace_size() const {
  const std::scoped_lock lock(mutex_);
  return needs_own_workspace_ ? needed(layer(), reserved_.rbegin()->first) : 0;
}

EngineLayer::Grant EngineLayer::grant(std::int64_t tokens) const {
  const std::scoped_lock lock(mutex_);
  const auto profile = reserved_.lower_bound(tokens);
  require(profile != reserved_.end(), "no profile of the engine reaches ", tokens, " tokens");
  const auto& [most_tokens, size] = *profile;
  const bool is_outgrown = substitutes_.contains(most_tokens) && needed(layer(), tokens) > size;
  return {is_outgrown ? substitutes_.at(most_tokens) : layer(), size, scratch_size_};
}

const Linear& EngineLayer::layer() const {
  if (!layer_) refuse("the plugin has not been configured");
  return *layer_;
}

Linear EngineLayer::make_layer(const LayerSpec& spec, const std::string& tactics) const {
  const Buffer stand_in(spec.packed_size(), host_.device);
  return {spec,
          stand_in.bytes(),
          host_.device,
          {.cache = tactics.empty() ? TuningCache::in_memory() : TuningCache::from_bytes(tactics)}};
}

std::size_t EngineLayer::needed(const Linear& layer, std::int64_t tokens) const {
  return scratch_size_ + layer.workspace_size(tokens);
}

bool EngineLayer::fits(const Linear& layer) const {
  return std::ranges::all_of(
      reserved_, [&](const auto& profile) { return needed(layer, profile.first) <= profile.second; });
}

std::optional<Linear> EngineLayer::substitute_for(std::int64_t tokens, std::size_t size) const {
  for (const Tactic& tactic : layer().tactics(tokens)) {
    if (Linear held = layer().with_tactic(tactic); needed(held, tokens) <= size) return held;
  }
  return std::nullopt;
}

}  // namespace garfish::tensorrt
