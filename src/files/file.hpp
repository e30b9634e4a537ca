#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <system_error>
#include <vector>

#include "core/errors.hpp"

namespace garfish::detail {

using Path = std::filesystem::path;

/// A path as it may appear in a message.
inline std::string shown(const Path& path) {
  return detail::quoted(path.native());
}

/// Throws "cannot ACTION 'PATH': REASON". The reason is errno's unless one is given.
[[noreturn]] void fail_io(std::string_view action, const Path& path, std::error_code reason = {});

/// Runs `function`, and names `subject` in any error that it throws.
template <class Function>
auto concerning(const std::string& subject, const Function& function) {
  try {
    return function();
  } catch (const Error& error) {
    fail(error.code(), subject, ": ", error.what());
  }
}

/// Whether anything has this name, even a broken link.
bool is_present(const Path& path);
bool is_folder(const Path& path);
/// Whether `path` is `place` or lies in it, or is a link that leads there, if only on its way elsewhere.
bool is_within(Path path, const Path& place);
/// The names in a folder, sorted.
std::vector<std::string> list_folder(const Path& folder);

/// An open regular file. Reads and writes give their own offsets, so threads can share it.
class File {
 public:
  /// Opens for reading. A Git LFS pointer is refused, as it stands for a file that was never downloaded.
  static File open(const Path& path);
  /// An empty file in `folder` that has no name, so that the system removes it however the process ends.
  /// Messages call it `purpose`.
  static File unnamed(const Path& folder, const Path& purpose);

  File(File&& other) noexcept;
  File(const File&) = delete;
  File& operator=(File&&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  [[nodiscard]] const Path& path() const { return path_; }
  [[nodiscard]] std::int64_t size() const;

  [[nodiscard]] std::string read(std::int64_t offset, std::int64_t size) const;
  /// Maps a range for as long as the result lives. Null if the range is empty.
  [[nodiscard]] std::shared_ptr<const std::byte> map(std::int64_t offset, std::int64_t size) const;

  void write(std::int64_t offset, std::span<const std::byte> bytes) const;
  void write(std::int64_t offset, std::string_view text) const;
  /// Writes a range of another file, holding little of it at a time.
  void copy(std::int64_t offset, const File& source, std::int64_t source_offset, std::int64_t size) const;
  void set_permissions(std::filesystem::perms permissions) const;
  [[nodiscard]] std::filesystem::perms permissions() const;
  /// Waits until what was written is on the disk.
  void flush() const;
  /// Gives an unnamed, flushed file a name that is not taken, on the same file system.
  void name_as(const Path& path) const;

 private:
  /// Takes over the result of a call that opens a file, and throws if that failed.
  File(int descriptor, std::string_view action, const Path& path);

  int descriptor_;
  Path path_;
};

}  // namespace garfish::detail
