#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

// Dotted names of tensors and layers, such as "model.layers.0.mlp.down_proj.weight".

namespace garfish::detail {

/// What follows the last dot, or the whole name.
std::string_view last_part(std::string_view name);
/// What precedes the last dot; empty if there is none.
std::string_view parent_of(std::string_view name);

/// Sorts alphabetically, except that "layers.2" comes before "layers.10".
void sort_naturally(std::vector<std::string>& names);

using NamePattern = std::function<bool(const std::string& name)>;

inline constexpr std::string_view regex_marker = "re:";
inline constexpr std::size_t max_regex_length = 8192;
inline constexpr std::size_t max_regex_count = 4096;  ///< In one list of a config.

/// Matches names whose start fits the regular expression that follows `regex_marker` in `pattern`.
NamePattern regex_pattern(const std::string& pattern);

/// Whether the shell glob fits the whole name.
bool matches_glob(const std::string& glob, const std::string& name);

/// A pattern of `QuantizeModelOptions`.
NamePattern user_pattern(const std::string& pattern);

}  // namespace garfish::detail
