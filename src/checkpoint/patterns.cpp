#include "checkpoint/patterns.hpp"

#include <pcre2.h>

#include <algorithm>
#include <array>
#include <ctime>
#include <memory>
#include <new>
#include <set>

#include "checkpoint/names.hpp"
#include "core/errors.hpp"

namespace garfish::detail {
namespace {

constexpr std::size_t most_patterns = 100'000;
constexpr std::size_t most_compiled_bytes = 64'000'000;
constexpr std::uint32_t most_steps_for_a_name = 200'000;
constexpr std::uint32_t most_kibibytes_for_a_name = 16'000;
constexpr std::chrono::seconds most_time(4);
/// On top of that, since a large mixture of experts has 70,000 layers to match.
constexpr std::chrono::microseconds time_for_each_name(100);

[[noreturn]] void refuse_pattern(const std::string& text, std::string_view reason) {
  fail(ErrorCode::unsupported, "cannot read the pattern ", detail::quoted(text), ": ", reason);
}

std::string describe_error(int code) {
  std::array<PCRE2_UCHAR, 256> words{};
  pcre2_get_error_message(code, words.data(), words.size());
  return reinterpret_cast<const char*>(words.data());
}

template <class Object>
std::shared_ptr<Object> owned(Object* object, void (*free)(Object*)) {
  if (object == nullptr) throw std::bad_alloc();
  return {object, free};
}

/// What the regular expressions of a list share.
class RegexEngine {
 public:
  RegexEngine() {
    pcre2_set_match_limit(limits_.get(), most_steps_for_a_name);
    pcre2_set_heap_limit(limits_.get(), most_kibibytes_for_a_name);
  }

  std::function<bool(const std::string&)> compile(const std::string& text) {
    int error = 0;
    PCRE2_SIZE place = 0;
    pcre2_code* compiled = pcre2_compile(reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(),
                                         PCRE2_ANCHORED, &error, &place, nullptr);
    if (compiled == nullptr) refuse_pattern(text, describe_error(error));
    const std::shared_ptr<pcre2_code> code = owned(compiled, pcre2_code_free);
    std::size_t bytes = 0;
    pcre2_pattern_info(compiled, PCRE2_INFO_SIZE, &bytes);
    compiled_bytes_ += bytes;
    if (compiled_bytes_ > most_compiled_bytes)
      refuse_pattern(text, concat("with the others it takes over ", most_compiled_bytes, " bytes"));
    return [text, code, limits = limits_, scratch = scratch_](const std::string& name) {
      const int result = pcre2_match(code.get(), reinterpret_cast<PCRE2_SPTR>(name.data()), name.size(), 0, 0,
                                     scratch.get(), limits.get());
      if (result < PCRE2_ERROR_NOMATCH) {
        fail(ErrorCode::unsupported, "cannot try the pattern ", detail::quoted(text), " on ",
             detail::quoted(name), ": ", describe_error(result));
      }
      return result != PCRE2_ERROR_NOMATCH;
    };
  }

 private:
  std::shared_ptr<pcre2_match_context> limits_ =
      owned(pcre2_match_context_create(nullptr), pcre2_match_context_free);
  std::shared_ptr<pcre2_match_data> scratch_ =
      owned(pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  std::size_t compiled_bytes_ = 0;
};

/// Text that every match of a pattern has. It may be empty.
struct Clue {
  std::string text;
  bool is_at_start = true;
};

Clue clue_in_regex(std::string_view regex) {
  if (regex.find('|') != std::string_view::npos) return {};
  if (regex.starts_with('^')) regex.remove_prefix(1);
  Clue clue{.text = "", .is_at_start = !regex.starts_with(".*")};
  if (!clue.is_at_start) regex.remove_prefix(2);
  while (!regex.empty()) {
    const std::size_t length = regex.starts_with(R"(\.)") ? 2 : 1;
    const bool is_special =
        length == 1 && std::string_view(R"(\^$()[]*+?{)").find(regex[0]) != std::string_view::npos;
    // What follows may make this character optional: a repeat, or a comment or an empty quotation before one.
    const std::string_view rest = regex.substr(length);
    if (is_special || rest.find_first_of("*?{") == 0 || rest.starts_with("(?#") ||
        rest.starts_with(R"(\E)") || rest.starts_with(R"(\Q)"))
      break;
    clue.text += regex[0] == '.' ? PrefixIndex::wildcard : regex[length - 1];
    regex = rest;
  }
  return clue;
}

Clue clue_in_glob(std::string_view glob) {
  const bool is_at_start = !glob.starts_with('*');
  if (!is_at_start) glob.remove_prefix(1);
  return {std::string(glob.substr(0, glob.find_first_of(R"(*?[\)"))), is_at_start};
}

/// Unlike the time of day, this stands still while the thread is kept from running.
std::chrono::nanoseconds thread_time() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

}  // namespace

Pattern Pattern::of_user(const std::string& text) {
  if (text.starts_with(regex_marker)) return {text.substr(regex_marker.size())};
  return {text, Syntax::glob_of_parts};
}

PatternList::PatternList(const std::vector<Pattern>& patterns) {
  if (patterns.size() > most_patterns)
    fail(ErrorCode::unsupported, "a list has ", patterns.size(), " patterns, past the limit of ",
         most_patterns);
  RegexEngine engine;
  std::vector<PrefixIndex::Entry> by_start;
  std::vector<PrefixIndex::Entry> by_inner_text;
  for (const Pattern& pattern : patterns) {
    const std::string& text = pattern.text;
    if (text.size() > max_pattern_length)
      refuse_pattern(text, concat("it is longer than the limit of ", max_pattern_length, " bytes"));
    Clue clue;
    if (pattern.syntax == Pattern::Syntax::regex) {
      clue = clue_in_regex(text);
      matchers_.push_back(engine.compile(text));
    } else if (pattern.syntax == Pattern::Syntax::glob) {
      clue = clue_in_glob(text);
      matchers_.emplace_back(std::bind_front(matches_glob, text));
    } else {
      clue.text = text.starts_with('.') ? "" : text.substr(0, text.find_first_of(R"(*?[\)"));
      if (clue.text.ends_with('.')) clue.text.pop_back();  // It may match the dot that is added to a name.
      clue.is_at_start = false;
      matchers_.emplace_back([glob = concat("*.", text, ".*")](const std::string& name) {
        return matches_glob(glob, concat(".", name, "."));
      });
    }
    (clue.is_at_start || clue.text.empty() ? by_start : by_inner_text)
        .emplace_back(std::move(clue.text), matchers_.size() - 1);
  }
  by_start_ = PrefixIndex(std::move(by_start));
  by_inner_text_ = PrefixIndex(std::move(by_inner_text));
}

std::vector<std::size_t> PatternList::matching(const std::string& name) const {
  if (matchers_.empty()) return {};
  const std::chrono::nanoseconds origin = thread_time() - time_spent_ + time_for_each_name;
  const auto charge = [&] {
    time_spent_ = thread_time() - origin;
    if (time_spent_ <= most_time) return;
    fail(ErrorCode::unsupported, "matching a list of ", matchers_.size(),
         " patterns to the layers takes over ", most_time.count(), " seconds; use fewer or simpler ones");
  };
  std::vector<std::size_t> places;
  by_start_.find(name, places);
  for (std::size_t offset = 0; offset < name.size(); ++offset)
    by_inner_text_.find(std::string_view(name).substr(offset), places);
  std::ranges::sort(places);
  places.erase(std::ranges::unique(places).begin(), places.end());
  std::erase_if(places, [&](std::size_t place) {
    charge();
    return !matchers_[place](name);
  });
  charge();
  return places;
}

std::vector<std::size_t> PatternList::matching_any(const std::vector<std::string>& names) const {
  std::set<std::size_t> places;
  for (const std::string& name : names) {
    for (const std::size_t place : matching(name)) places.insert(place);
  }
  return {places.begin(), places.end()};
}

}  // namespace garfish::detail
