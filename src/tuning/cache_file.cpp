#include "tuning/cache_file.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstdlib>
#include <thread>

#include "files/atomic_output.hpp"
#include "tuning/cache_format.hpp"

namespace garfish::detail {
namespace {

Path from_environment(const char* variable) {
  const char* value = secure_getenv(variable);
  return value != nullptr ? value : "";
}

/// A lock on a file beside the cache, since each write replaces the cache itself. The system releases it
/// however the process ends.
class WriteLock {
 public:
  explicit WriteLock(const Path& path)
      : descriptor_(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK, 0666)) {
    if (descriptor_ < 0) fail_io("lock", path);
    // A writer that was stopped must not hang every other.
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(20);
    while (flock(descriptor_, LOCK_EX | LOCK_NB) != 0) {
      const std::error_code reason(errno, std::generic_category());
      if (reason != std::errc::operation_would_block || std::chrono::steady_clock::now() > deadline) {
        close(descriptor_);
        fail_io("lock", path, reason);
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
  }
  WriteLock(const WriteLock&) = delete;
  WriteLock& operator=(const WriteLock&) = delete;
  /// Closing alone would not release it if another thread had forked meanwhile.
  ~WriteLock() {
    flock(descriptor_, LOCK_UN);
    close(descriptor_);
  }

 private:
  int descriptor_;
};

CacheEntries read_unless_damaged(const Path& file) {
  try {
    return read_cache_file(file);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::invalid_file) throw;
    return {};
  }
}

}  // namespace

Path users_cache_file() {
  if (Path named = from_environment("GARFISH_CACHE"); !named.empty()) return named;
  Path folder = from_environment("XDG_CACHE_HOME");
  if (!folder.is_absolute()) folder = from_environment("HOME") / ".cache";
  return folder.is_absolute() ? folder / "garfish" / cache_file_name : Path();
}

CacheEntries read_cache_file(const Path& file) {
  std::error_code ignored;
  if (status(file, ignored).type() == std::filesystem::file_type::not_found) return {};
  std::string text;
  try {
    const File opened = File::open(file);
    text = opened.read(0, std::min(opened.size(), max_cache_bytes + 1));
  } catch (const Error& error) {
    fail(ErrorCode::io, error.what());  // Whatever it is, it is not a damaged cache.
  }
  return parse_cache(text, file);
}

void update_cache_file(const Path& file, const std::function<CacheEntries(const CacheEntries&)>& update) {
  using std::filesystem::perms;
  std::error_code ignored;
  const perms mode = status(file, ignored).permissions();
  // A rename would replace even a file that its owner has made read-only.
  if ((mode & perms::owner_write) == perms::none) fail(ErrorCode::io, shown(file), " is read-only");
  read_unless_damaged(file);  // Leaves no lock beside a file that is not ours.
  const AtomicFile output(file, IfExists::replace);
  const WriteLock lock(output.target().native() + ".lock");
  const std::string text = format_cache(update(read_unless_damaged(file)));
  if (std::ssize(text) > max_cache_bytes)
    fail(ErrorCode::unsupported, shown(file), " would pass the limit of ", max_cache_bytes, " bytes");
  output.file().write(0, text);
  output.commit();
}

}  // namespace garfish::detail
