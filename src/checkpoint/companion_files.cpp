#include "checkpoint/companion_files.hpp"

#include <algorithm>
#include <optional>

#include "checkpoint/model_folder.hpp"
#include "checkpoint/names.hpp"

namespace garfish::detail {
namespace {

/// No subfolder of a real model has this many entries. The limit matters because each file is held open until
/// the output is complete.
constexpr int most_entries_in_a_subfolder = 100;

bool matches_any(const std::string& name, std::initializer_list<const char*> globs) {
  return std::ranges::any_of(globs, [&](const char* glob) { return matches_glob(glob, name); });
}

/// Small weights with names of their own, such as a further head's, are companions. Those in safetensors are
/// not, since a server would take them for shards, unless they are an adapter's.
bool is_needless_file(const std::string& name) {
  if (is_safetensors(name)) return name != "adapter_model.safetensors";
  return is_other_weights(name) &&
         (!matches_any(name, {"*.bin", "*.pt", "*.pth"}) ||
          matches_any(name, {"pytorch_model*", "model*", "consolidated*", "openvino*", "ggml*", "optimizer*",
                             "scheduler*", "rng_state*", "training_args*"}));
}

bool holds_the_same_model(const Path& subfolder, const Json& config) {
  if (!config["model_type"].is_string() || !is_present(subfolder / config_file_name)) return false;
  try {
    return read_model_config(subfolder)["model_type"].choice_or("") == config["model_type"].choice();
  } catch (const Error&) {
    return false;  // A module's own config may hold anything.
  }
}

bool is_needless_folder(const Path& subfolder, const Json& config) {
  return matches_any(subfolder.filename(),
                     {"onnx*", "openvino*", "coreml", "tflite", "gguf", "metal", "original", "checkpoint-*",
                      "global_step*", "runs", "wandb", "__pycache__"}) ||
         holds_the_same_model(subfolder, config);
}

/// The files in a subfolder and below it. Nothing if there are too many, as there are round a loop of links.
std::optional<std::vector<std::string>> files_under(const Path& folder, const std::string& subfolder) {
  std::vector<std::string> files;
  int entries = 0;
  for (std::vector<Path> pending{subfolder}; !pending.empty();) {
    const Path current = pending.back();
    pending.pop_back();
    for (const std::string& name : list_folder(folder / current)) {
      if (name.starts_with('.')) continue;
      if (++entries > most_entries_in_a_subfolder) return std::nullopt;
      if (is_folder(folder / current / name)) {
        pending.push_back(current / name);
      } else {
        files.push_back(current / name);
      }
    }
  }
  return files;
}

/// An unreadable file is no reason to stop. It could be a picture that was never fetched from Git LFS.
bool is_readable(const Path& file) {
  try {
    File::open(file);
    return true;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace

OtherFiles list_other_files(const Path& folder, const Json& config, const TensorMap& tensors,
                            const Path& output) {
  const std::vector<Path> read = tensors.files();
  OtherFiles files;
  for (const std::string& name : list_folder(folder)) {
    const Path path = folder / name;
    if (name.starts_with('.') || name == config_file_name || name == index_file_name ||
        std::ranges::binary_search(read, path))
      continue;
    if (!is_folder(path)) {
      (is_needless_file(name) ? files.omitted : files.companions).push_back(name);
      continue;
    }
    const auto inner = is_needless_folder(path, config) || is_within(output, folder / name)
                           ? std::nullopt
                           : files_under(folder, name);
    if (!inner) {
      files.omitted.push_back(name);
      continue;
    }
    for (const std::string& file : *inner)
      (is_readable(folder / file) ? files.companions : files.omitted).push_back(file);
  }
  return files;
}

}  // namespace garfish::detail
