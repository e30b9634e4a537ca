#include "checkpoint/names.hpp"

#include <fnmatch.h>

#include <algorithm>
#include <regex>

#include "core/errors.hpp"

namespace garfish::detail {
namespace {

// The default matcher backtracks, so a pattern in a file could take exponential time.
#ifdef __GLIBCXX__
constexpr auto regex_syntax = std::regex::ECMAScript | std::regex_constants::__polynomial;
#else
constexpr auto regex_syntax = std::regex::ECMAScript;
#endif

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

/// ECMAScript would take Python's and PCRE's other escapes, such as \Z, for plain letters.
void check_escapes(const std::string& pattern) {
  constexpr std::string_view foreign = "ACEGHKNPQRUVXZaeghkpz";
  for (auto at = pattern.find('\\'); at != std::string::npos; at = pattern.find('\\', at + 2)) {
    if (foreign.find(pattern[at + 1]) != std::string_view::npos) {
      fail(ErrorCode::unsupported, "cannot read the pattern ", detail::quoted(pattern), ": the escape \\",
           pattern.substr(at + 1, 1), " is not supported");
    }
  }
}

}  // namespace

std::string_view last_part(std::string_view name) {
  return name.substr(name.rfind('.') + 1);
}

std::string_view parent_of(std::string_view name) {
  const std::size_t dot = name.rfind('.');
  return name.substr(0, dot == std::string_view::npos ? 0 : dot);
}

void sort_naturally(std::vector<std::string>& names) {
  std::vector<std::pair<std::string, std::string>> keyed;
  keyed.reserve(names.size());
  for (const std::string& name : names) keyed.emplace_back(natural_key(name), name);
  std::ranges::sort(keyed);
  std::ranges::transform(keyed, names.begin(), [](const auto& entry) { return entry.second; });
}

NamePattern regex_pattern(const std::string& pattern) {
  if (pattern.size() > max_regex_length) {
    fail(ErrorCode::unsupported, "the pattern ", detail::quoted(pattern), " is longer than the limit of ",
         max_regex_length, " bytes");
  }
  check_escapes(pattern);
  try {
    return [regex = std::regex(pattern.substr(regex_marker.size()), regex_syntax)](const std::string& name) {
      return std::regex_search(name, regex, std::regex_constants::match_continuous);
    };
  } catch (const std::regex_error& error) {
    fail(ErrorCode::unsupported, "cannot read the pattern ", detail::quoted(pattern), ": ", error.what());
  }
}

bool matches_glob(const std::string& glob, const std::string& name) {
  return fnmatch(glob.c_str(), name.c_str(), 0) == 0;
}

NamePattern user_pattern(const std::string& pattern) {
  if (pattern.starts_with(regex_marker)) return regex_pattern(pattern);
  return [glob = concat("*.", pattern, ".*")](const std::string& name) {
    return matches_glob(glob, concat(".", name, "."));
  };
}

}  // namespace garfish::detail
