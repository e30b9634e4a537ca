#pragma once

#include <string>
#include <vector>

#include "checkpoint/file.hpp"
#include "checkpoint/json.hpp"
#include "checkpoint/safetensors.hpp"

namespace garfish::detail {

inline constexpr const char* config_file_name = "config.json";
inline constexpr const char* weights_file_name = "model.safetensors";

/// Reads a Hugging Face model's config.json.
Json read_model_config(const Path& folder);

/// Reads the headers of its model.safetensors or, like transformers, failing that of the shards in its index.
/// Failing both, it reads the safetensors file of this folder that has `other_stem`.
TensorMap read_model_tensors(const Path& folder, const std::string& other_stem = "");

/// What a model's folder holds besides its config, its safetensors files and hidden files.
struct OtherFiles {
  std::vector<std::string> companions;  ///< The tokenizer, the licence and the like.
  std::vector<std::string> omitted;     ///< Folders, and weights in other formats.
};

OtherFiles list_other_files(const Path& folder);

}  // namespace garfish::detail
