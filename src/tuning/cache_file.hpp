#pragma once

#include <functional>

#include "files/file.hpp"
#include "tuning/choices.hpp"

namespace garfish::detail {

/// Of the cache in a folder.
inline constexpr std::string_view cache_file_name = "tuning.json";

/// The file that the environment names for the user's cache. Empty if it names none.
Path users_cache_file();

/// Empty if there is no such file. Throws as `parse_cache` does, or if the file cannot be read.
CacheEntries read_cache_file(const Path& file);

/// Replaces the file's entries with what `update` makes of them, atomically, while other processes wait their
/// turn. A damaged cache counts as empty. Throws, leaving the file alone, if it is anything else or
/// read-only.
void update_cache_file(const Path& file, const std::function<CacheEntries(const CacheEntries&)>& update);

}  // namespace garfish::detail
