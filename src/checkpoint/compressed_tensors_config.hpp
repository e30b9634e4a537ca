#pragma once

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

}  // namespace garfish::detail::compressed_tensors
