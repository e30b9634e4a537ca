#include "files/file.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <utility>

namespace garfish::detail {
namespace {

constexpr mode_t new_file_mode = 0666;  // Less the user's umask.

struct stat status_of(int descriptor, const Path& path) {
  struct stat status{};
  if (fstat(descriptor, &status) != 0) fail_io("examine", path);
  return status;
}

}  // namespace

void fail_io(std::string_view action, const Path& path, std::error_code reason) {
  if (!reason) reason = {errno, std::generic_category()};
  fail(ErrorCode::io, "cannot ", action, " ", shown(path), ": ", reason.message());
}

bool is_present(const Path& path) {
  std::error_code ignored;
  return exists(symlink_status(path, ignored));
}

bool is_folder(const Path& path) {
  std::error_code ignored;
  return is_directory(path, ignored);
}

bool is_within(Path path, const Path& place) {
  constexpr int most_links = 40;  // The system follows no more.
  std::error_code error;
  path = absolute(path, error);
  for (int links = 0; links < most_links; ++links) {
    if (equivalent(path, place, error)) return true;
    const Path parent = weakly_canonical(path.parent_path(), error);
    for (Path above = parent; !above.empty();
         above = above.has_relative_path() ? above.parent_path() : Path()) {
      if (equivalent(above, place, error)) return true;
    }
    if (!is_symlink(path, error)) break;
    path = parent / read_symlink(path, error);
  }
  return false;
}

std::vector<std::string> list_folder(const Path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error); !error && entry != end(entry);
       entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  if (error) fail_io("open the folder", folder, error);
  std::ranges::sort(names);
  return names;
}

File::File(int descriptor, std::string_view action, const Path& path) : descriptor_(descriptor) {
  if (descriptor < 0) fail_io(action, path);
  path_ = path;
}

File::File(File&& other) noexcept
    : descriptor_(std::exchange(other.descriptor_, -1)), path_(std::move(other.path_)) {}

File::~File() {
  if (descriptor_ >= 0) close(descriptor_);
}

File File::open(const Path& path) {
  // Without O_NONBLOCK, opening a pipe would wait for a writer.
  File file(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK), "open", path);
  const struct stat status = status_of(file.descriptor_, path);
  if (!S_ISREG(status.st_mode)) fail(ErrorCode::io, shown(path), " is not a regular file");
  constexpr std::string_view lfs_pointer = "version https://git-lfs";
  if (status.st_size >= std::ssize(lfs_pointer) && file.read(0, std::ssize(lfs_pointer)) == lfs_pointer) {
    fail(ErrorCode::invalid_file, shown(path), " is a Git LFS pointer; fetch the file with 'git lfs pull'");
  }
  return file;
}

File File::unnamed(const Path& folder, const Path& purpose) {
  int descriptor = ::open(folder.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, new_file_mode);
  if (descriptor < 0) {  // Network file systems, among others, lack O_TMPFILE.
    std::string name = folder / ".garfish-XXXXXX";
    // mkostemp would make it private, whatever the user's umask. So it only serves to find a free name.
    if (const int placeholder = mkostemp(name.data(), O_CLOEXEC); placeholder >= 0) {
      close(placeholder);
      unlink(name.c_str());
      descriptor = ::open(name.c_str(), O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC, new_file_mode);
    }
    if (descriptor >= 0) unlink(name.c_str());
  }
  return {descriptor, "create", purpose};
}

std::int64_t File::size() const {
  return status_of(descriptor_, path_).st_size;
}

std::string File::read(std::int64_t offset, std::int64_t size) const {
  std::string bytes(size, '\0');
  for (std::int64_t done = 0; done < size;) {
    const ssize_t count = pread(descriptor_, bytes.data() + done, size - done, offset + done);
    if (count == 0) fail(ErrorCode::io, shown(path_), " was truncated while in use");
    if (count < 0 && errno != EINTR) fail_io("read", path_);
    done += std::max<ssize_t>(count, 0);
  }
  return bytes;
}

std::shared_ptr<const std::byte> File::map(std::int64_t offset, std::int64_t size) const {
  if (size == 0) return nullptr;
  // Touching a mapped page past the end of the file would kill the process.
  if (offset + size > this->size()) fail(ErrorCode::io, shown(path_), " was truncated while in use");
  const std::int64_t lead = offset % sysconf(_SC_PAGESIZE);
  void* start = mmap(nullptr, lead + size, PROT_READ, MAP_PRIVATE, descriptor_, offset - lead);
  if (start == MAP_FAILED) fail_io("map", path_);
  return {static_cast<const std::byte*>(start) + lead, [=](const std::byte*) { munmap(start, lead + size); }};
}

void File::write(std::int64_t offset, std::span<const std::byte> bytes) const {
  for (std::int64_t done = 0; done < std::ssize(bytes);) {
    const ssize_t count = pwrite(descriptor_, bytes.data() + done, bytes.size() - done, offset + done);
    if (count < 0 && errno != EINTR) fail_io("write", path_);
    done += std::max<ssize_t>(count, 0);
  }
}

void File::write(std::int64_t offset, std::string_view text) const {
  write(offset, std::as_bytes(std::span(text)));
}

void File::copy(std::int64_t offset, const File& source, std::int64_t source_offset,
                std::int64_t size) const {
  constexpr std::int64_t most_bytes = std::int64_t{4} << 20;
  for (std::int64_t done = 0; done < size; done += most_bytes) {
    write(offset + done, source.read(source_offset + done, std::min(most_bytes, size - done)));
  }
}

void File::set_permissions(std::filesystem::perms permissions) const {
  // A file system without permissions, such as FAT, refuses this, and has nothing that it could keep private.
  fchmod(descriptor_, static_cast<mode_t>(permissions));
}

std::filesystem::perms File::permissions() const {
  return static_cast<std::filesystem::perms>(status_of(descriptor_, path_).st_mode) &
         std::filesystem::perms::all;
}

void File::flush() const {
  if (fsync(descriptor_) != 0) fail_io("write", path_);
}

void File::name_as(const Path& path) const {
  const std::string self = concat("/proc/self/fd/", descriptor_);
  if (linkat(AT_FDCWD, self.c_str(), AT_FDCWD, path.c_str(), AT_SYMLINK_FOLLOW) == 0) return;
  // Only a file made with O_TMPFILE can be linked, and only where /proc is mounted.
  const File named(::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR), "create", path_);
  named.set_permissions(permissions());
  named.copy(0, *this, 0, size());
  named.flush();
}

}  // namespace garfish::detail
