#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "files/file.hpp"
#include "tuning/choices.hpp"

// The cache as JSON. docs/tuning.md describes the format.

namespace garfish::detail {

inline constexpr std::int64_t max_cache_bytes = 32'000'000;

std::string format_cache(const CacheEntries& entries);

/// Leaves out each damaged entry, with a warning that names `source`. Throws `ErrorCode::invalid_file` if the
/// whole is damaged, and `ErrorCode::unsupported` if it is no cache that this version knows.
CacheEntries parse_cache(std::string_view text, const Path& source);

}  // namespace garfish::detail
