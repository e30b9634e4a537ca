#pragma once

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "checkpoint/patterns.hpp"
#include "files/json.hpp"
#include "garfish/scheme.hpp"

namespace garfish::detail::compressed_tensors {

/// An entry of `config_groups`. Each question refuses an answer that the library lacks.
class Group {
 public:
  Group(const Json& group, const Json& common_format)
      : group_(group), format_(group["format"].is_present() ? group["format"] : common_format) {}

  /// Of the weights. Scales for a whole tensor make it `Scheme::all_outputs`.
  [[nodiscard]] Scheme scheme() const;
  [[nodiscard]] InputRounding input_rounding() const;
  /// Whether the codes are in `weight_packed`. A config that names no single format leaves that to the
  /// tensors.
  [[nodiscard]] bool is_packed(bool by_tensors) const;
  /// Whether there must be a `weight_g_idx`.
  [[nodiscard]] bool has_act_order() const;

 private:
  Json group_;
  Json format_;
};

/// Which group of a `quantization_config` each layer belongs to.
class Config {
 public:
  /// Refuses sparse storage, and pruned experts.
  explicit Config(const Json& settings);

  /// Null if the layer is ignored or is nobody's target. `names` are those of `LayerTensors`.
  [[nodiscard]] const Group* group_of(const std::vector<std::string>& names) const;

 private:
  /// The entries of `targets` or `ignore` lists, each with its group.
  class Targets {
   public:
    explicit Targets(const std::vector<std::pair<Json, Group>>& lists);
    /// Exact names come first, then regular expressions in alphabetical order, then the class.
    [[nodiscard]] const Group* find(const std::vector<std::string>& names) const;

   private:
    std::map<std::string, Group> names_;
    PatternList patterns_;
    std::vector<Group> groups_of_patterns_;
  };

  static std::vector<std::pair<Json, Group>> target_lists(const Json& settings);

  Targets targets_;
  Targets ignored_;
};

}  // namespace garfish::detail::compressed_tensors
