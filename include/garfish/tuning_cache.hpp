#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "garfish/export.h"

namespace garfish {

namespace detail {
class TuningStore;
}

/// The tactics that `tune` has found. Copies share them, and any number of threads may use one at once.
/// A cache that is damaged, made for other hardware or read-only costs a warning, and never an error.
class GARFISH_API TuningCache {
 public:
  /// The user's: the file that GARFISH_CACHE names, or else garfish/tuning.json in XDG_CACHE_HOME or
  /// ~/.cache. A process reads it once, when it is first needed.
  TuningCache() = default;
  /// Reads a file, which need not exist. `tune` adds to it, and keeps what other processes have added.
  static TuningCache open(const std::filesystem::path& file);
  /// Empty, and without a file.
  static TuningCache in_memory();
  /// Holds what `to_bytes` gave, and has no file.
  static TuningCache from_bytes(std::string_view bytes);

  [[nodiscard]] std::string to_bytes() const;
  /// Empty if there is none.
  [[nodiscard]] std::filesystem::path file() const;

 private:
  friend class detail::TuningStore;
  explicit TuningCache(std::shared_ptr<detail::TuningStore> store) : store_(std::move(store)) {}

  std::shared_ptr<detail::TuningStore> store_;  ///< Null for the user's.
};

}  // namespace garfish
