#include "checkpoint/setting_choice.hpp"

#include <algorithm>
#include <functional>
#include <tuple>

#include "checkpoint/architecture.hpp"
#include "checkpoint/settings.hpp"
#include "formats/input_rounding.hpp"

namespace garfish::detail {
namespace {

using Names = std::vector<std::string>;
using Candidates = std::vector<const Setting*>;

/// Whether `attempt` finds no contradiction in a copy of the tensors. A refusal is passed on, since a setting
/// that cannot be read may still be the layer's own.
template <class Attempt>
bool passes(LayerTensors tensors, const Attempt& attempt) {
  try {
    return attempt(tensors);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::invalid_file) throw;
    return false;
  }
}

/// Keeps those that `is_preferred`, unless that would leave none.
template <class Test>
void narrow(Candidates& candidates, const Test& is_preferred) {
  if (candidates.size() < 2) return;
  Candidates preferred;
  std::ranges::copy_if(candidates, std::back_inserter(preferred), is_preferred);
  if (!preferred.empty()) candidates = std::move(preferred);
}

/// Zero points and act-order tell apart settings that have the same codes.
void narrow_by_weights(Candidates& candidates, const LayerTensors& stored) {
  narrow(candidates, [&](const Setting* setting) {
    return passes(stored, [&](LayerTensors& tensors) {
      std::ignore = setting->weights(tensors);
      return !tensors.has_untaken("weight_");
    });
  });
}

void add_once(Candidates& candidates, const Setting* setting) {
  if (candidates.size() < max_settings_tried && std::ranges::count(candidates, setting) == 0)
    candidates.push_back(setting);
}

class ChoosingImporter final : public Importer {
 public:
  ChoosingImporter(NamedSettings settings, const LayerNaming& naming)
      : named_(std::move(settings)), naming_(naming), exclusions_(named_.excluded_patterns) {
    std::vector<Pattern> patterns;
    patterns.reserve(named_.by_pattern.size());
    for (const auto& [pattern, setting] : named_.by_pattern) patterns.push_back(pattern);
    patterns_ = PatternList(patterns);
  }

  [[nodiscard]] ImportedLayer weights(LayerTensors& tensors) const override {
    const Choice& choice = choice_for(tensors);
    ImportedLayer layer = choice.candidates.front()->weights(tensors);
    if (choice.is_named) return layer;
    for (const Setting* other : choice.candidates) {
      if (other->weights(tensors).scheme != layer.scheme) refuse_as_unnamed(tensors, "weights");
    }
    return layer;
  }

  [[nodiscard]] Activations activations(LayerTensors& tensors) const override {
    Choice choice = choice_for(tensors);
    // A setting that needs a scale is not the layer's if there is none. A scale that is there may be left
    // over, so it only decides between settings that both name the layer.
    const auto narrow_by = [&](const auto& test) {
      narrow(choice.candidates, [&](const Setting* setting) {
        return passes(tensors, [&](LayerTensors& copy) { return test(setting->activations(copy).rounding); });
      });
    };
    narrow_by([](InputRounding /*rounding*/) { return true; });
    if (choice.is_named) narrow_by(uses_input_scale);
    const Activations first = choice.candidates.front()->activations(tensors);
    if (choice.is_named) return first;
    for (const Setting* other : choice.candidates) {
      if (other->activations(tensors).rounding != first.rounding) refuse_as_unnamed(tensors, "activations");
    }
    return first;
  }

 private:
  struct Choice {
    std::string layer;
    Candidates candidates;  ///< At least one.
    bool is_named = true;
  };

  [[noreturn]] static void refuse_as_unnamed(const LayerTensors& tensors, std::string_view difference) {
    fail(ErrorCode::unsupported, tensors.subject(),
         " is named by none of the config's settings that fit its ", "tensors, and their ", difference,
         " differ; add its name to its own setting");
  }

  /// Each layer asks twice in a row, and matching patterns is most of the time that opening takes.
  [[nodiscard]] const Choice& choice_for(const LayerTensors& tensors) const {
    if (last_choice_.layer != tensors.name()) last_choice_ = choose(tensors);
    return last_choice_;
  }

  [[nodiscard]] Choice choose(const LayerTensors& tensors) const {
    const Names spellings = naming_.spellings(tensors.name());
    if (named_.settings.empty() || is_excluded(spellings)) tensors.reject_as_unquantized();
    if (named_.settings.size() == 1) return {tensors.name(), {named_.settings.front().get()}};

    const std::initializer_list<std::function<Candidates()>> ranks = {
        [&] { return by_name(under_any_parent(spellings)); },
        [&] { return by_pattern(patterns_.matching_any(spellings)); },
        [&] { return by_name(under_any_parent(enclosing_names(spellings))); },
        [&] { return by_pattern(matching_enclosing(patterns_, spellings)); },
        [&] { return by_name({is_embedding(tensors.name()) ? "Embedding" : "Linear"}); }};
    const Setting* closest = nullptr;
    for (const std::function<Candidates()>& rank : ranks) {
      const Candidates named = rank();
      if (closest == nullptr && !named.empty()) closest = named.front();
      if (Candidates found = fitting(named, tensors); !found.empty())
        return {tensors.name(), std::move(found)};
    }
    if (Candidates found = fitting(all(), tensors); !found.empty())
      return {tensors.name(), std::move(found), false};
    if (closest == nullptr) tensors.reject_as_unquantized();
    return {tensors.name(), {closest}};  // Reading by it says what does not fit.
  }

  /// A pattern may be meant for only one of the spellings, and a layer's own name is more exact than one.
  [[nodiscard]] bool is_excluded(const Names& spellings) const {
    return std::ranges::all_of(spellings, [&](const std::string& name) {
      return named_.excluded_names.contains(name) ||
             (!named_.by_name.contains(name) && exclusions_.any_matches(name));
    });
  }

  [[nodiscard]] static Candidates fitting(Candidates candidates, const LayerTensors& stored) {
    std::erase_if(candidates, [&](const Setting* setting) {
      return !passes(stored, [&](LayerTensors& tensors) {
        setting->check_codes(tensors);
        return true;
      });
    });
    narrow_by_weights(candidates, stored);
    return candidates;
  }

  [[nodiscard]] Candidates by_name(const Names& names) const {
    Candidates candidates;
    for (const std::string& name : names) {
      auto [entry, end] = named_.by_name.equal_range(name);
      for (std::size_t count = 0; entry != end && count < max_settings_tried; ++entry, ++count)
        add_once(candidates, entry->second);
    }
    return candidates;
  }

  [[nodiscard]] Candidates by_pattern(const std::vector<std::size_t>& places) const {
    Candidates candidates;
    for (const std::size_t place : places) add_once(candidates, named_.by_pattern[place].second);
    return candidates;
  }

  /// None if there are too many to try, since one that was left out might fit too.
  [[nodiscard]] Candidates all() const {
    Candidates candidates;
    if (named_.settings.size() > max_settings_tried) return candidates;
    for (const std::unique_ptr<Setting>& setting : named_.settings) candidates.push_back(setting.get());
    return candidates;
  }

  NamedSettings named_;
  LayerNaming naming_;
  PatternList exclusions_;
  PatternList patterns_;
  mutable Choice last_choice_;
};

}  // namespace

std::unique_ptr<Importer> choosing_importer(NamedSettings settings, const LayerNaming& naming) {
  return std::make_unique<ChoosingImporter>(std::move(settings), naming);
}

}  // namespace garfish::detail
