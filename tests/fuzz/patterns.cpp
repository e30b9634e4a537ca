// The input has a pattern on each line of the sections "regex", "glob" and "user", and a name on each line of
// "names". A list tries only the patterns that its index picks, and must find what trying them all does.

#include "checkpoint/patterns.hpp"

#include <pcre2.h>

#include <algorithm>
#include <memory>
#include <optional>
#include <sstream>

#include "checkpoint/names.hpp"
#include "harness.hpp"
#include "outline.hpp"

namespace garfish::fuzzing {
namespace {

using detail::Pattern;

/// Absent if it takes too long to tell.
std::optional<bool> matches_regex(const std::string& regex, const std::string& name) {
  int error = 0;
  PCRE2_SIZE place = 0;
  const std::unique_ptr<pcre2_code, decltype(&pcre2_code_free)> code(
      pcre2_compile(reinterpret_cast<PCRE2_SPTR>(regex.data()), regex.size(), PCRE2_ANCHORED, &error, &place,
                    nullptr),
      pcre2_code_free);
  const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> scratch(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  const std::unique_ptr<pcre2_match_context, decltype(&pcre2_match_context_free)> limits(
      pcre2_match_context_create(nullptr), pcre2_match_context_free);
  pcre2_set_match_limit(limits.get(), 10'000);
  const int result = pcre2_match(code.get(), reinterpret_cast<PCRE2_SPTR>(name.data()), name.size(), 0, 0,
                                 scratch.get(), limits.get());
  if (result < PCRE2_ERROR_NOMATCH) return std::nullopt;
  return result != PCRE2_ERROR_NOMATCH;
}

std::optional<bool> matches(const Pattern& pattern, const std::string& name) {
  if (pattern.syntax == Pattern::Syntax::regex) return matches_regex(pattern.text, name);
  if (pattern.syntax == Pattern::Syntax::glob) return detail::matches_glob(pattern.text, name);
  return detail::matches_glob("*." + pattern.text + ".*", "." + name + ".");
}

}  // namespace

void fuzz(std::string_view input) {
  std::vector<Pattern> patterns;
  std::vector<std::string> names;
  for (const auto& [title, text] : read_sections(input)) {
    std::istringstream lines(text);
    for (std::string line; std::getline(lines, line);) {
      if (title == "regex") patterns.push_back({line});
      if (title == "glob") patterns.push_back({line, Pattern::Syntax::glob});
      if (title == "user") patterns.push_back(Pattern::of_user(line));
      if (title == "names") names.push_back(line);
    }
  }
  const detail::PatternList list(patterns);
  for (const std::string& name : names) {
    const std::vector<std::size_t> found = list.matching(name);
    for (std::size_t place = 0; place < patterns.size(); ++place) {
      const std::optional<bool> expected = matches(patterns[place], name);
      if (expected && *expected != std::ranges::binary_search(found, place))
        expect(false, "the list agrees with " + patterns[place].text + " on " + name);
    }
  }
}

}  // namespace garfish::fuzzing
