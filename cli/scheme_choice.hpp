#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "garfish/scheme.hpp"

namespace garfish::cli {

/// The FP8 weights that share a scale.
enum class ScaleSpan : std::uint8_t { output, block, tensor };

/// What the arguments say of a scheme.
struct SchemeChoice {
  std::optional<std::string> name;
  std::optional<std::int32_t> group_size;
  std::optional<ZeroKind> zero_kind;
  std::optional<ScaleSpan> scale_span;
  std::optional<InputRounding> input_rounding;

  /// `usual`, changed as the arguments ask. Throws at an option that does not go with the result.
  [[nodiscard]] Scheme applied_to(const Scheme& usual) const;
};

}  // namespace garfish::cli
