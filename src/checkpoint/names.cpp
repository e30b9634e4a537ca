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

bool is_any_of(char character, std::string_view characters) {
  return characters.find(character) != std::string_view::npos;
}

[[noreturn]] void refuse_pattern(const std::string& pattern, std::string_view reason) {
  fail(ErrorCode::unsupported, "cannot read the pattern ", detail::quoted(pattern), ": ", reason);
}

/// ECMAScript would take Python's and PCRE's other escapes, such as \Z, for plain letters. The number of a
/// back-reference could overflow before the matcher refused it.
void check_escapes(const std::string& pattern) {
  constexpr std::string_view foreign = "123456789ACEGHKNPQRUVXZaceghkpz";
  for (auto at = pattern.find('\\'); at != std::string::npos; at = pattern.find('\\', at + 2)) {
    if (is_any_of(pattern[at + 1], foreign))
      refuse_pattern(pattern, concat("the escape ", pattern.substr(at, 2), " is not supported"));
  }
}

/// The place of the last byte of the character, escape or set that starts here.
std::size_t end_of_atom(const std::string& pattern, std::size_t at) {
  if (pattern[at] != '[') return pattern[at] == '\\' ? at + 1 : at;
  for (++at; at < pattern.size() && pattern[at] != ']'; ++at) {
    const bool starts_class = pattern[at] == '[' && is_any_of(pattern[at + 1], ":.=");
    if (starts_class) at = std::min(pattern.find(']', at), pattern.size());
    if (pattern[at] == '\\') ++at;
  }
  return at;
}

/// How many copies the matcher makes for "N", "N," or "N,M", as far as the limit.
std::size_t copies_for(std::string_view counts) {
  std::size_t most = 1;
  std::size_t count = 0;
  for (const char digit : counts) {
    count = digit >= '0' && digit <= '9' ? std::min(10 * count + (digit - '0'), max_regex_length + 1) : 0;
    most = std::max(most, count);
  }
  return counts.ends_with(',') ? most + 1 : most;
}

/// The matcher writes out counted repeats, and starts afresh at each lookahead. So nesting either would take
/// exponential time.
void check_nesting(const std::string& pattern) {
  struct Group {
    std::size_t start = 0;
    bool is_in_lookahead = false;
  };
  std::vector<Group> groups(1);
  std::size_t length = 0;  // With repeats written out.
  std::size_t atom_start = 0;
  for (std::size_t at = 0; at < pattern.size(); ++at) {
    const std::string_view rest = std::string_view(pattern).substr(at);
    if (rest.starts_with('{')) {
      const std::string_view counts = rest.substr(1, rest.find('}') - 1);
      length = atom_start + (length - atom_start) * copies_for(counts);
      at += counts.size() + 1;
    } else if (rest.starts_with('(')) {
      const bool is_lookahead = rest.starts_with("(?=") || rest.starts_with("(?!");
      if (is_lookahead && groups.back().is_in_lookahead) refuse_pattern(pattern, "it nests lookaheads");
      groups.push_back({length++, is_lookahead || groups.back().is_in_lookahead});
    } else if (rest.starts_with(')') && groups.size() > 1) {
      atom_start = groups.back().start;
      groups.pop_back();
    } else if (!is_any_of(rest.front(), "*+?")) {
      atom_start = length++;
      at = end_of_atom(pattern, at);
    }
    if (length > max_regex_length)
      refuse_pattern(pattern,
                     concat("its repeats make it longer than the limit of ", max_regex_length, " bytes"));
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
  check_nesting(pattern);
  try {
    return [regex = std::regex(pattern.substr(regex_marker.size()), regex_syntax)](const std::string& name) {
      return std::regex_search(name, regex, std::regex_constants::match_continuous);
    };
  } catch (const std::regex_error& error) {
    refuse_pattern(pattern, error.what());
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
