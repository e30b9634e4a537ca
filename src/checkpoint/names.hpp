#pragma once

#include <initializer_list>
#include <optional>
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
/// The last part that is no number, such as "mlp" in "merger.mlp.0".
std::string_view own_name(std::string_view name);
/// The start of a name, up to the first number that more parts follow. Absent outside of any block.
std::optional<std::string_view> list_of_blocks(std::string_view layer);
/// The runs of letters in a name, in lower case.
std::vector<std::string> words_of(std::string_view name);
bool is_among(std::string_view text, std::initializer_list<std::string_view> texts);

/// Sorts alphabetically, except that "layers.2" comes before "layers.10".
void sort_naturally(std::vector<std::string>& names);

/// Whether the shell glob fits the whole name.
bool matches_glob(const std::string& glob, const std::string& name);

}  // namespace garfish::detail
