#pragma once

#include <string>
#include <string_view>
#include <vector>

// Dotted names of tensors and layers, such as "model.layers.0.mlp.down_proj.weight".

namespace garfish::detail {

/// What follows the last dot, or the whole name.
std::string_view last_part(std::string_view name);
/// What precedes the last dot; empty if there is none.
std::string_view parent_of(std::string_view name);

std::vector<std::string_view> parts_of(std::string_view name);
/// Whether a part has digits, and nothing else.
bool is_number(std::string_view part);

/// Sorts alphabetically, except that "layers.2" comes before "layers.10".
void sort_naturally(std::vector<std::string>& names);

/// Whether the shell glob fits the whole name.
bool matches_glob(const std::string& glob, const std::string& name);

}  // namespace garfish::detail
