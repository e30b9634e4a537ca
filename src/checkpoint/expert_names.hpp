#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

// How files, configs and readers name a module of experts and the matrices in it.

namespace garfish::detail {

inline constexpr std::string_view gate_projection = "gate_proj";
inline constexpr std::string_view up_projection = "up_proj";
inline constexpr std::string_view down_projection = "down_proj";
/// The gate and the up projection in one matrix.
inline constexpr std::string_view fused_projection = "gate_up_proj";

/// The module of experts that a tensor belongs to, such as "model.layers.0.mlp.experts", or nothing.
std::string_view experts_module_of(std::string_view tensor);

/// The parent of a module's numbered experts. That is the module itself, but in Granite's own files.
std::string list_of_experts(std::string_view module);

/// The name of an expert's matrix, such as "model.layers.0.mlp.experts.3.w1", taken apart.
struct ExpertMatrixName {
  std::string_view list;        ///< "model.layers.0.mlp.experts"
  std::string_view number;      ///< "3"
  std::string_view projection;  ///< "w1"

  /// Absent for any other layer.
  static std::optional<ExpertMatrixName> of(std::string_view layer);
};

/// One of the four projections above for each of its spellings, and otherwise nothing.
std::string_view usual_projection(std::string_view projection);

/// What else a config or a reader may call an expert's matrix. Each takes the names of the model's code that
/// it ran on, and those need not be the file's.
std::vector<std::string> other_spellings(const ExpertMatrixName& matrix);

}  // namespace garfish::detail
