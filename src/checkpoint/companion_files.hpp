#pragma once

#include <string>
#include <vector>

#include "checkpoint/safetensors.hpp"
#include "files/json.hpp"

namespace garfish::detail {

/// What a model's folder holds besides its config, the files of its tensors and hidden files, by paths that
/// are relative to it. Whatever the model might need is a companion.
struct OtherFiles {
  std::vector<std::string> companions;  ///< The tokenizer, chat templates, further modules and the like.
  std::vector<std::string> omitted;     ///< Files and folders: other copies of the model, and training's.
};

/// `output` is omitted if it is among them.
OtherFiles list_other_files(const Path& folder, const Json& config, const TensorMap& tensors,
                            const Path& output);

}  // namespace garfish::detail
