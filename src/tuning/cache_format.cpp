#include "tuning/cache_format.hpp"

#include <utility>

#include "files/json.hpp"
#include "tuning/ranges.hpp"

namespace garfish::detail {
namespace {

constexpr std::string_view format_name = "garfish-tuning";
constexpr std::int64_t format_version = 1;

/// One range a line, so that people can read and compare caches.
std::string format_members(const TuningKey& key, const Choices& choices) {
  std::string text = concat(R"("problem": )", json_string(key.problem), R"(, "environment": )",
                            json_string(key.environment), R"(, "ranges": [)");
  std::string_view separator = "\n  ";
  for (const auto& [last, choice] : choices) {
    text += concat(std::exchange(separator, ",\n  "), R"({"first": )", choice.first_tokens, R"(, "last": )",
                   last, R"(, "tactic": )", json_string(choice.tactic), R"(, "ns": )", choice.ns,
                   R"(, "untuned_ns": )", choice.untuned_ns, "}");
  }
  return text + "]";
}

/// FNV-1a. A changed digit could otherwise name a cuBLASLt algorithm whose output was never checked.
std::int64_t checksum_of(std::string_view text) {
  std::uint32_t hash = 2166136261;
  for (const char character : text) hash = (hash ^ static_cast<unsigned char>(character)) * 16777619;
  return hash;
}

/// Version 0.1 left the workspace out of the problem of an fp8 layer if it had the default size.
TuningKey migrated(TuningKey key) {
  std::string& problem = key.problem;
  if (problem.find(", fp8, ") == std::string::npos || problem.find(", workspace ") != std::string::npos)
    return key;
  constexpr std::string_view end_of_dtype = "f16";
  if (const std::size_t place = problem.find(end_of_dtype); place != std::string::npos)
    problem.insert(place + end_of_dtype.size(), ", workspace 33554432");
  return key;
}

CacheEntries::value_type parse_entry(const Json& entry) {
  const TuningKey key{entry["problem"].string(), entry["environment"].string()};
  Choices choices;
  for (const Json& range : entry["ranges"].elements()) {
    const Choice choice{range["first"].integer(), range["tactic"].string(), range["ns"].integer(),
                        range["untuned_ns"].integer()};
    const std::int64_t last = range["last"].integer();
    if (choice.first_tokens < 1 || choice.first_tokens > last || last > max_tuned_tokens)
      range.reject(ErrorCode::invalid_file, "is no range of token counts");
    choices[last] = choice;
  }
  if (entry["checksum"].integer() != checksum_of(format_members(key, choices)))
    entry.reject(ErrorCode::invalid_file, "does not match its checksum");
  return {migrated(key), choices};
}

std::string opening() {
  return concat(R"({"format": ")", format_name, R"(", "version": )", format_version, ",");
}

/// The entries of a cache in this version of the format. Any other file is not ours to replace, so only text
/// that starts as ours does can count as damaged.
std::vector<Json> list_entries(std::string_view text, const Path& source) {
  try {
    const Json root = Json::parse(text, source);
    if (root["format"].string() != format_name) root["format"].reject(ErrorCode::invalid_file, "is not ours");
    if (const std::int64_t version = root["version"].integer(); version != format_version) {
      fail(ErrorCode::unsupported, shown(source), " is in version ", version,
           " of the format, and this Garfish reads version ", format_version);
    }
    if (!root["entries"].is_present()) root["entries"].reject(ErrorCode::invalid_file, "is missing");
    return root["entries"].elements();
  } catch (const Error& error) {
    if (error.code() != ErrorCode::invalid_file || text.starts_with(opening()) || opening().starts_with(text))
      throw;
    fail(ErrorCode::unsupported, shown(source), " is not a tuning cache; remove it, or name another file");
  }
}

}  // namespace

std::string format_cache(const CacheEntries& entries) {
  std::string text = opening() + R"( "entries": [)";
  std::string_view separator = "\n ";
  for (const auto& [key, choices] : entries) {
    const std::string members = format_members(key, choices);
    text += concat(std::exchange(separator, ",\n "), R"({"checksum": )", checksum_of(members), ", ", members,
                   "}");
  }
  return text + "]}\n";
}

CacheEntries parse_cache(std::string_view text, const Path& source) {
  if (std::ssize(text) > max_cache_bytes)
    fail(ErrorCode::unsupported, shown(source), " is longer than the limit of ", max_cache_bytes, " bytes");
  CacheEntries entries;
  int damaged = 0;
  std::string first_damage;
  for (const Json& entry : list_entries(text, source)) {
    try {
      entries.insert(parse_entry(entry));
    } catch (const Error& error) {
      if (damaged++ == 0) first_damage = error.what();
    }
  }
  if (damaged > 0)
    warn(concat("ignoring ", damaged, " of the tuning cache's entries as damaged: ", first_damage));
  return entries;
}

}  // namespace garfish::detail
