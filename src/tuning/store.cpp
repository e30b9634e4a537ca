#include "tuning/store.hpp"

#include <algorithm>

#include "tuning/cache_file.hpp"
#include "tuning/cache_format.hpp"

namespace garfish {
namespace detail {
namespace {

void overlay(CacheEntries& entries, const CacheEntries& newer) {
  for (const auto& [key, choices] : newer) {
    for (const auto& [last, choice] : choices) entries[key][last] = choice;
  }
}

}  // namespace

TuningStore& TuningStore::of(const TuningCache& cache) {
  if (cache.store_) return *cache.store_;
  static std::recursive_mutex mutex;
  static TuningStore* users = nullptr;  // Never destroyed: threads may outlive `main`.
  const std::scoped_lock lock(mutex);
  if (users == nullptr) {
    users = new TuningStore;
    if (const Path file = users_cache_file(); !file.empty()) users->open(file);
  }
  return *users;
}

void TuningStore::open(const Path& file) {
  std::error_code error;
  file_ = absolute(file, error);  // The working directory may change before the cache is written.
  if (error) file_ = file;
  if (!file_.has_filename() || is_folder(file_)) file_ /= cache_file_name;
  take_in([&] { return read_cache_file(file_); });
}

void TuningStore::load(std::string_view bytes) {
  take_in([&] { return parse_cache(bytes, "(bytes)"); });
}

void TuningStore::take_in(const std::function<CacheEntries()>& read) {
  try {
    const CacheEntries entries = read();
    const std::scoped_lock lock(mutex_);
    overlay(entries_, entries);
  } catch (const Error& error) {
    warn(concat("ignoring the tuning cache: ", error.what()));
  }
}

CacheEntries TuningStore::entries() const {
  const std::scoped_lock lock(mutex_);
  return entries_;
}

Choices TuningStore::find(const std::string& problem, const std::function<std::string()>& environment) const {
  std::unique_lock lock(mutex_);
  const auto first = entries_.lower_bound({problem, ""});
  if (first == entries_.end() || first->first.problem != problem) return {};
  const std::string other = first->first.environment;
  lock.unlock();
  const TuningKey key{problem, environment()};
  lock.lock();
  if (const auto found = entries_.find(key); found != entries_.end()) return found->second;
  if (!warned_environments_.insert(other).second) return {};
  lock.unlock();
  warn(concat("ignoring tuning for ", detail::quoted(other), ", since this is ",
              detail::quoted(key.environment)));
  return {};
}

bool TuningStore::record(const TuningKey& key, const Choices& choices) {
  std::unique_lock lock(mutex_);
  if (!choices.empty()) {
    overlay(recorded_, {{key, choices}});
    overlay(entries_, {{key, choices}});
    ++records_;
  }
  const std::int64_t records = records_;
  if (file_.empty() || saved_records_ == records) return true;
  lock.unlock();
  try {
    update_cache_file(file_, [this](const CacheEntries& saved) {
      const std::scoped_lock merging(mutex_);
      overlay(entries_, saved);
      overlay(entries_, recorded_);
      return entries_;
    });
    lock.lock();
    saved_records_ = std::max(saved_records_, records);
    return true;
  } catch (const Error& error) {
    warn(concat("tuning is not saved, and lasts for this process only: ", error.what()));
    return false;
  }
}

}  // namespace detail

using detail::TuningStore;

TuningCache TuningCache::open(const std::filesystem::path& file) {
  detail::require(!file.empty(), "the tuning cache's path is empty");
  return TuningCache(std::make_shared<TuningStore>(file));
}

TuningCache TuningCache::in_memory() {
  return TuningCache(std::make_shared<TuningStore>());
}

TuningCache TuningCache::from_bytes(std::string_view bytes) {
  TuningCache cache = in_memory();
  cache.store_->load(bytes);
  return cache;
}

std::string TuningCache::to_bytes() const {
  return detail::format_cache(TuningStore::of(*this).entries());
}

std::filesystem::path TuningCache::file() const {
  return TuningStore::of(*this).file();
}

}  // namespace garfish
