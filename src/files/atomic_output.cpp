#include "files/atomic_output.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <utility>

namespace garfish::detail {
namespace {

using std::filesystem::perms;

/// A folder is no model without this file.
constexpr const char* key_file_name = "config.json";

/// A hidden folder in `parent`, removed with all that is left in it unless it is kept.
class Staging {
 public:
  Staging(const Path& parent, const Path& target) {
    std::string name = parent / ".garfish-XXXXXX";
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

  [[nodiscard]] const Path& folder() const { return folder_; }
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

/// All permissions if there is no such file.
perms permissions_of(const Path& path) {
  std::error_code ignored;
  return status(path, ignored).permissions() & perms::all;
}

void check_spared(const Path& source, const Path& target) {
  require(!is_within(source, target), "the output ", shown(target), is_folder(target) ? " holds " : " is ",
          "one of the inputs, ", shown(source), "; choose another");
}

File file_made_from(const std::vector<Path>& sources, const Path& workplace, const Path& target) {
  File file = File::unnamed(workplace, target);
  perms permissions = is_present(target) ? permissions_of(target) : file.permissions();
  for (const Path& source : sources) permissions &= permissions_of(source);
  file.set_permissions(permissions);
  return file;
}

/// The first subfolder, at any depth, of which none of `files` is part. Empty if there is none.
Path foreign_subfolder(const Path& folder, const std::map<std::string, File>& files) {
  std::error_code error;
  for (std::filesystem::recursive_directory_iterator entry(folder, error); !error && entry != end(entry);
       entry.increment(error)) {
    if (!is_folder(entry->path())) continue;
    const std::string start = entry->path().lexically_relative(folder) / "";
    const auto next = files.lower_bound(start);
    if (next == files.end() || !next->first.starts_with(start)) return entry->path();
  }
  if (error) fail_io("open the folder", folder, error);
  return {};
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

/// Moves what `folder` holds into the staging, and the staged output into `folder`. The key file leaves first
/// and comes last, so no mixture of the two passes for a model. A failure undoes the moves.
void refill(const Path& folder, Staging& staging) {
  const auto key_file_last = [](std::vector<std::string> names) {
    std::ranges::stable_partition(names, [](const std::string& name) { return name != key_file_name; });
    return names;
  };
  std::vector<std::pair<Path, Path>> moves;
  for (const std::string& name : key_file_last(list_folder(folder))) {
    if (name != staging.folder().filename()) moves.emplace_back(folder / name, staging.replaced() / name);
  }
  std::ranges::reverse(moves);
  for (const std::string& name : key_file_last(list_folder(staging.output())))
    moves.emplace_back(staging.output() / name, folder / name);

  std::error_code reason;
  if (create_directory(staging.replaced(), reason); reason) fail_io("create", folder, reason);
  std::size_t done = 0;
  try {
    for (; done < moves.size(); ++done) move(moves[done].first, moves[done].second);
  } catch (const Error& error) {
    while (done > 0 && std::rename(moves[done - 1].second.c_str(), moves[done - 1].first.c_str()) == 0)
      --done;
    if (done == 0) throw;
    staging.keep();
    fail(error.code(), error.what(), "; the files that ", shown(folder), " has lost are in ",
         shown(staging.replaced()));
  }
}

}  // namespace

AtomicFile::AtomicFile(const Path& target, IfExists if_exists, const std::vector<Path>& sources)
    : target_(prepared(target)),
      if_exists_(if_exists),
      file_(file_made_from(sources, target_.parent_path(), target_)) {
  if (!is_folder(target_)) {
    for (const Path& source : sources) check_spared(source, target_);
  }
  check_file_target(target_, if_exists_);
}

void AtomicFile::commit() const {
  file_.flush();
  const Staging staging(target_.parent_path(), target_);
  file_.name_as(staging.output());
  check_file_target(target_, if_exists_);
  if (if_exists_ == IfExists::replace || !try_to_move(staging.output(), target_, RENAME_NOREPLACE)) {
    move(staging.output(), target_);
  }
  try_to_flush(target_.parent_path());
}

AtomicFolder::AtomicFolder(const Path& target, IfExists if_exists, const Path& origin)
    : target_(prepared(target)), if_exists_(if_exists), origin_(origin) {
  if (!is_present(target_)) return;
  if (!is_folder(target_)) fail(ErrorCode::io, shown(target_), " exists and is not a folder");
  if (!origin.empty()) {
    std::error_code ignored;
    require(!equivalent(origin, target_, ignored), "the output ", shown(target),
            " is the model itself; choose another folder");
    // Even a file that is not read, such as another copy of the weights, may be a link into the target.
    for (const std::string& name : list_folder(origin)) {
      if (!equivalent(origin / name, target_, ignored)) check_spared(origin / name, target_);
    }
  }
  if (if_exists_ == IfExists::fail && !list_folder(target_).empty()) fail_exists(target_);
}

const File& AtomicFolder::add(const std::string& name, const std::vector<Path>& sources) {
  for (const Path& source : sources) check_spared(source, target_);
  return files_.emplace(name, file_made_from(sources, workplace(), target_ / name)).first->second;
}

void AtomicFolder::check_replaceable() const {
  if (!is_present(target_) || list_folder(target_).empty()) return;
  if (if_exists_ == IfExists::fail) fail_exists(target_);
  if (const Path foreign = foreign_subfolder(target_, files_); !foreign.empty())
    fail(ErrorCode::io, "will not replace ", shown(target_), ", which has the subfolder ", shown(foreign));
  if (!is_present(target_ / key_file_name))
    fail(ErrorCode::io, "will not replace ", shown(target_), ", which has no ", key_file_name);
}

void AtomicFolder::commit() const {
  for (const auto& [name, file] : files_) file.flush();  // The slow step, so done while nothing has a name.
  check_replaceable();
  const bool is_new = !is_present(target_);
  Staging staging(workplace(), target_);
  make_folder(staging.output(), "");
  for (const auto& [name, file] : files_) {
    Path subfolder;
    for (const Path& part : Path(name).parent_path()) make_folder(staging.output(), subfolder /= part);
    file.name_as(staging.output() / name);
    try_to_flush(staging.output() / subfolder);
  }
  if (is_new) {
    move(staging.output(), target_);  // Fails if the target has just appeared, with files.
  } else {
    refill(target_, staging);
  }
  try_to_flush(staging.folder().parent_path());
}

Path AtomicFolder::workplace() const {
  return is_present(target_) ? target_ : target_.parent_path();
}

void AtomicFolder::make_folder(const Path& root, const Path& name) const {
  const perms allowed =
      (origin_.empty() ? perms::all : permissions_of(origin_ / name)) & permissions_of(target_ / name);
  if (mkdir((root / name).c_str(), static_cast<mode_t>(allowed | perms::owner_all)) != 0 && errno != EEXIST)
    fail_io("create", target_ / name);
}

}  // namespace garfish::detail
