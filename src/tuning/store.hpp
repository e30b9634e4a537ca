#pragma once

#include <cstdint>
#include <functional>
#include <mutex>
#include <set>
#include <string>

#include "files/file.hpp"
#include "garfish/tuning_cache.hpp"
#include "tuning/choices.hpp"

namespace garfish::detail {

/// What a `TuningCache` holds. Every failure of its file becomes a warning. The warning handler may call back
/// into the library, so it is never called with the mutex held.
class TuningStore {
 public:
  TuningStore() = default;
  explicit TuningStore(const Path& file) { open(file); }

  static TuningStore& of(const TuningCache& cache);
  /// Takes in the entries of `to_bytes`.
  void load(std::string_view bytes);

  [[nodiscard]] const Path& file() const { return file_; }
  [[nodiscard]] CacheEntries entries() const;

  /// Asks for the environment only if the problem has entries, because that can load a library.
  [[nodiscard]] Choices find(const std::string& problem,
                             const std::function<std::string()>& environment) const;
  /// Adds to the key's ranges, here and in the file, and takes in what others have saved there. False if the
  /// file could not be written. Even with no choices it saves earlier ones that the file may lack, since its
  /// caller may rely on them.
  bool record(const TuningKey& key, const Choices& choices);

 private:
  void open(const Path& file);
  void take_in(const std::function<CacheEntries()>& read);

  Path file_;
  mutable std::mutex mutex_;
  CacheEntries entries_;
  CacheEntries recorded_;  ///< What this process has timed. These entries win over the file's.
  std::int64_t records_ = 0;
  std::int64_t saved_records_ = 0;  ///< How many of the calls counted in `records_` are known to be saved.
  mutable std::set<std::string> warned_environments_;
};

}  // namespace garfish::detail
