#include "files/atomic_output.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>

namespace garfish::detail {
namespace {

/// A hidden folder beside `target`, removed with all that is left in it unless it is kept.
class Staging {
 public:
  explicit Staging(const Path& target) {
    std::string name = target.parent_path() / ".garfish-XXXXXX";
    if (mkdtemp(name.data()) == nullptr) fail_io("create", target);
    folder_ = name;
  }
  Staging(const Staging&) = delete;
  Staging(Staging&&) = delete;
  Staging& operator=(const Staging&) = delete;
  Staging& operator=(Staging&&) = delete;
  ~Staging() {
    std::error_code ignored;
    if (!is_kept_) remove_all(folder_, ignored);
  }

  [[nodiscard]] Path output() const { return folder_ / "output"; }
  [[nodiscard]] Path replaced() const { return folder_ / "replaced"; }
  void keep() { is_kept_ = true; }

 private:
  Path folder_;
  bool is_kept_ = false;
};

/// Makes a folder's entries survive a loss of power. Not every file system offers that.
void try_to_flush(const Path& folder) {
  const int descriptor = open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0) return;
  fsync(descriptor);
  close(descriptor);
}

/// The target with links followed, so that a rename lands where they point, and with its parents made.
Path prepared(const Path& target) {
  require(!target.empty(), "the output's path is empty");
  std::error_code error;
  Path path = absolute(target, error);
  if (!error) path = weakly_canonical(path, error);
  if (!path.has_filename()) path = path.parent_path();
  if (!error) create_directories(path.parent_path(), error);
  if (error) fail_io("create", target, error);
  return path;
}

[[noreturn]] void fail_exists(const Path& target) {
  fail(ErrorCode::io, shown(target), " exists already; choose another name, or replace it (--force)");
}

void check_file_target(const Path& target, IfExists if_exists) {
  if (!is_present(target)) return;
  std::error_code ignored;
  if (!is_regular_file(target, ignored))
    fail(ErrorCode::io, shown(target), " exists and is not a regular file");
  if (if_exists == IfExists::fail) fail_exists(target);
}

bool is_mount_point(const Path& folder) {
  struct stat inner{};
  struct stat outer{};
  return stat(folder.c_str(), &inner) == 0 && stat(folder.parent_path().c_str(), &outer) == 0 &&
         inner.st_dev != outer.st_dev;
}

/// Throws unless the target may be written, and says whether a folder with files in it is to be replaced.
bool check_folder_target(const Path& target, IfExists if_exists) {
  if (!is_present(target)) return false;
  if (!is_folder(target)) fail(ErrorCode::io, shown(target), " exists and is not a folder");
  if (is_mount_point(target))
    fail(ErrorCode::io, shown(target), " is a mount point; name a folder inside it");
  const std::vector<std::string> names = list_folder(target);
  if (names.empty()) return false;
  if (if_exists == IfExists::fail) fail_exists(target);
  if (!is_present(target / "config.json") ||
      std::ranges::any_of(names, [&](const std::string& name) { return is_folder(target / name); })) {
    fail(ErrorCode::io, "will not replace ", shown(target), ", which has subfolders or no config.json");
  }
  return true;
}

void move(const Path& from, const Path& to) {
  if (std::rename(from.c_str(), to.c_str()) != 0) fail_io("create", to);
}

/// False if the file system does not know the flag.
bool try_to_move(const Path& from, const Path& to, unsigned flag) {
  if (renameat2(AT_FDCWD, from.c_str(), AT_FDCWD, to.c_str(), flag) == 0) return true;
  if (errno != EINVAL && errno != ENOSYS) fail_io("create", to);
  return false;
}

void replace_folder(Staging& staging, const Path& target) {
  if (try_to_move(staging.output(), target, RENAME_EXCHANGE)) return;
  move(target, staging.replaced());
  try {
    move(staging.output(), target);
  } catch (const Error& error) {
    if (std::rename(staging.replaced().c_str(), target.c_str()) == 0) throw;
    staging.keep();
    fail(error.code(), error.what(), "; what it held is now in ", shown(staging.replaced()));
  }
}

}  // namespace

AtomicFile::AtomicFile(const Path& target, IfExists if_exists)
    : target_(prepared(target)), if_exists_(if_exists), file_(File::unnamed(target_.parent_path(), target_)) {
  check_file_target(target_, if_exists_);
}

void AtomicFile::commit() const {
  file_.flush();
  const Staging staging(target_);
  file_.name_as(staging.output());
  check_file_target(target_, if_exists_);
  if (if_exists_ == IfExists::replace || !try_to_move(staging.output(), target_, RENAME_NOREPLACE)) {
    move(staging.output(), target_);
  }
  try_to_flush(target_.parent_path());
}

AtomicFolder::AtomicFolder(const Path& target, IfExists if_exists)
    : target_(prepared(target)), if_exists_(if_exists) {
  check_folder_target(target_, if_exists_);
}

const File& AtomicFolder::add(const std::string& name) {
  return files_.emplace(name, File::unnamed(target_.parent_path(), target_ / name)).first->second;
}

void AtomicFolder::commit() const {
  for (const auto& [name, file] : files_) file.flush();  // The slow step, so done while nothing has a name.
  Staging staging(target_);
  std::error_code error;
  if (create_directory(staging.output(), error); error) fail_io("create", target_, error);
  for (const auto& [name, file] : files_) file.name_as(staging.output() / name);
  try_to_flush(staging.output());
  if (check_folder_target(target_, if_exists_)) {
    replace_folder(staging, target_);
  } else {
    move(staging.output(), target_);  // Fails if the target has just gained files.
  }
  try_to_flush(target_.parent_path());
}

}  // namespace garfish::detail
