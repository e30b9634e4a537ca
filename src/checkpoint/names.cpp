#include "checkpoint/names.hpp"

#include <fnmatch.h>

#include <algorithm>
#include <cctype>

namespace garfish::detail {
namespace {

/// The name with each number padded to a common width.
std::string natural_key(std::string_view name) {
  constexpr std::string_view digits = "0123456789";
  constexpr std::size_t width = 20;
  std::string key;
  while (!name.empty()) {
    const std::size_t number = std::min(name.find_first_not_of(digits), name.size());
    if (number > 0) key.append(width - std::min(number, width), '0');
    const std::size_t next = std::min(name.find_first_of(digits, number), name.size());
    key += name.substr(0, next);
    name.remove_prefix(next);
  }
  return key;
}

}  // namespace

std::string_view last_part(std::string_view name) {
  return name.substr(name.rfind('.') + 1);
}

std::string_view parent_of(std::string_view name) {
  const std::size_t dot = name.rfind('.');
  return name.substr(0, dot == std::string_view::npos ? 0 : dot);
}

std::vector<std::string_view> parts_of(std::string_view name) {
  std::vector<std::string_view> parts;
  for (std::size_t begin = 0; begin <= name.size(); begin += parts.back().size() + 1)
    parts.push_back(name.substr(begin, name.find('.', begin) - begin));
  return parts;
}

bool is_number(std::string_view part) {
  return !part.empty() && part.find_first_not_of("0123456789") == std::string_view::npos;
}

std::string_view own_name(std::string_view name) {
  while (is_number(last_part(name))) name = parent_of(name);
  return last_part(name);
}

std::optional<std::string_view> list_of_blocks(std::string_view layer) {
  const std::vector<std::string_view> parts = parts_of(parent_of(layer));
  const auto number = std::ranges::find_if(parts, is_number);
  if (number == parts.end()) return std::nullopt;
  return layer.substr(0, number->data() - layer.data());
}

std::vector<std::string> words_of(std::string_view name) {
  std::vector<std::string> words(1);
  for (const unsigned char character : name) {
    if (std::isalpha(character) != 0) {
      words.back() += static_cast<char>(std::tolower(character));
    } else if (!words.back().empty()) {
      words.emplace_back();
    }
  }
  if (words.back().empty()) words.pop_back();
  return words;
}

bool is_among(std::string_view text, std::initializer_list<std::string_view> texts) {
  return std::ranges::find(texts, text) != texts.end();
}

void sort_naturally(std::vector<std::string>& names) {
  std::vector<std::pair<std::string, std::string>> keyed;
  keyed.reserve(names.size());
  for (const std::string& name : names) keyed.emplace_back(natural_key(name), name);
  std::ranges::sort(keyed);
  std::ranges::transform(keyed, names.begin(), [](const auto& entry) { return entry.second; });
}

bool matches_glob(const std::string& glob, const std::string& name) {
  return fnmatch(glob.c_str(), name.c_str(), 0) == 0;
}

}  // namespace garfish::detail
