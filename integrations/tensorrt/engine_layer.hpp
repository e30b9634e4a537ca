#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <string>

#include "garfish/linear.hpp"
#include "plugin.hpp"

namespace garfish::tensorrt {

/// What building an engine decides about a layer: its tactics, and the workspace of each profile.
///
/// TensorRT does not say which clone it will save, so all clones share one of these. Nor does it tell a call
/// how large its workspace is, so this remembers every size that it reported, and never exceeds one.
class EngineLayer {
 public:
  /// What a call may use. Its workspace starts with the scratch space.
  struct Grant {
    Linear layer;  ///< It has no weights until `with_buffer` gives it some.
    std::size_t workspace_size = 0;
    std::size_t scratch_size = 0;
  };

  explicit EngineLayer(const Host& host) : host_(host) {}

  /// Returns false if it is already defined with another spec. Every member below but `load` needs a defined
  /// layer.
  bool define(const LayerSpec& spec, std::size_t scratch_size);
  [[nodiscard]] bool is_defined() const;
  [[nodiscard]] LayerSpec spec() const;

  void tune(std::int64_t least_tokens, std::int64_t most_tokens, double seconds);
  /// Fixes the workspace of a profile with at most this many tokens.
  void reserve(std::int64_t tokens);
  std::size_t workspace_size(std::int64_t tokens);

  /// Its fields include "outputs" and "inputs", from which the caller makes the spec for `load`.
  [[nodiscard]] Fields save() const;
  void load(const LayerSpec& spec, std::size_t scratch_size, const Fields& saved);

  /// 0, unless the engine was built elsewhere and its workspace is too small for every tactic here.
  [[nodiscard]] std::size_t own_workspace_size() const;
  [[nodiscard]] Grant grant(std::int64_t tokens) const;

 private:
  [[nodiscard]] const Linear& layer() const;
  [[nodiscard]] Linear make_layer(const LayerSpec& spec, const std::string& tactics) const;
  [[nodiscard]] std::size_t needed(const Linear& layer, std::int64_t tokens) const;
  [[nodiscard]] bool fits(const Linear& layer) const;
  /// The most promising tactic for a profile among those that fit its workspace.
  [[nodiscard]] std::optional<Linear> substitute_for(std::int64_t tokens, std::size_t size) const;

  Host host_;
  mutable std::mutex mutex_;
  std::optional<Linear> layer_;
  std::size_t scratch_size_ = 0;
  std::string tactics_;                           ///< A tuning cache, or empty.
  std::map<std::int64_t, std::size_t> reserved_;  ///< Bytes, by a profile's most tokens.
  /// Slower tactics that fit, by the same key. They are used if another GPU or release reserved too little
  /// for the layer's own choices. Allocating a workspace is the last resort, since one for each layer of each
  /// context could take gigabytes.
  std::map<std::int64_t, Linear> substitutes_;
  bool needs_own_workspace_ = false;
};

}  // namespace garfish::tensorrt
