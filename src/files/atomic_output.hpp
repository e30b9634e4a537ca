#pragma once

#include <map>
#include <string>

#include "files/file.hpp"
#include "garfish/tensor_file.hpp"

// Outputs are written to unnamed files, which neither a failure nor a kill leaves behind. `commit` names them
// in a hidden folder beside the target, and one rename then puts the result in place. The constructors refuse
// an unusable target before any work is done for it.

namespace garfish::detail {

class AtomicFile {
 public:
  AtomicFile(const Path& target, IfExists if_exists);

  /// Where the file will be, with links followed.
  [[nodiscard]] const Path& target() const { return target_; }
  [[nodiscard]] const File& file() const { return file_; }
  void commit() const;

 private:
  Path target_;
  IfExists if_exists_;
  File file_;
};

/// A model's folder. Since replacing one deletes all that it held, only a folder with a config.json and no
/// folders of its own is ever replaced.
class AtomicFolder {
 public:
  AtomicFolder(const Path& target, IfExists if_exists);

  /// Where the folder will be, with links followed.
  [[nodiscard]] const Path& target() const { return target_; }
  const File& add(const std::string& name);
  void commit() const;

 private:
  Path target_;
  IfExists if_exists_;
  std::map<std::string, File> files_;
};

}  // namespace garfish::detail
