#pragma once

#include <map>
#include <string>
#include <vector>

#include "files/file.hpp"
#include "garfish/tensor_file.hpp"

// Outputs are written to unnamed files, which neither a failure nor a kill leaves behind. `commit` names them
// in a hidden folder, and renames then put them in place. An unusable target is refused before any work is
// done for it.
//
// An output's `sources` are the files that it is made from. It never replaces one of them, and nobody may
// read it who may not read them all, or the file that it replaces.

namespace garfish::detail {

class AtomicFile {
 public:
  AtomicFile(const Path& target, IfExists if_exists, const std::vector<Path>& sources = {});

  /// Where the file will be, with links followed.
  [[nodiscard]] const Path& target() const { return target_; }
  [[nodiscard]] const File& file() const { return file_; }
  void commit() const;

 private:
  Path target_;
  IfExists if_exists_;
  File file_;
};

/// A model's folder. One that exists is kept, with its permissions, and only what it holds is replaced.
class AtomicFolder {
 public:
  /// `origin`, unless it is empty, is the folder of the model that this one is made from.
  AtomicFolder(const Path& target, IfExists if_exists, const Path& origin = {});

  /// `name` may have folders in it.
  const File& add(const std::string& name, const std::vector<Path>& sources = {});
  /// Once all files have been added, throws unless what the folder holds looks like an earlier such output:
  /// a config.json, and no subfolder that this one lacks. Replacing it deletes all of that.
  void check_replaceable() const;
  void commit() const;

 private:
  /// Where files wait for their names: on the target's file system, and as private as the target.
  [[nodiscard]] Path workplace() const;
  void make_folder(const Path& root, const Path& name) const;

  Path target_;
  IfExists if_exists_;
  Path origin_;
  std::map<std::string, File> files_;
};

}  // namespace garfish::detail
