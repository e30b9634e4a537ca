#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "checkpoint/patterns.hpp"
#include "checkpoint/producers.hpp"

// A config may have several settings, each for the layers that it names. The names may overlap, or be those
// of other code than wrote the file, so a layer's tensors have a say in which setting is its own.

namespace garfish::detail {

/// Reads a layer by one setting.
class Setting : public Importer {
 public:
  /// Throws `invalid_file` unless the codes and their scales have this setting's types and shapes.
  virtual void check_codes(LayerTensors& tensors) const = 0;
};

/// Of the settings that name a layer equally well, the earlier one in these lists is preferred.
struct NamedSettings {
  std::vector<std::unique_ptr<Setting>> settings;
  /// A key is a layer's name, or one of the classes "Linear" and "Embedding".
  std::multimap<std::string, const Setting*, std::less<>> by_name;
  std::vector<std::pair<Pattern, const Setting*>> by_pattern;
  /// The layers that stay dense.
  std::set<std::string, std::less<>> excluded_names;
  std::vector<Pattern> excluded_patterns;
};

/// Gives each layer the setting that names it most closely, among those that fit its codes. If none of them
/// names it, they must all mean the same.
std::unique_ptr<Importer> choosing_importer(NamedSettings settings, const LayerNaming& naming);

}  // namespace garfish::detail
