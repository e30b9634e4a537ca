#include "model_folder.hpp"

#include <algorithm>
#include <array>
#include <fstream>

#include "checkpoint/safetensors_writer.hpp"

namespace garfish::fuzzing {
namespace {

/// A fixed list, so that no input can write outside the folder.
constexpr auto file_names = std::to_array<std::string_view>(
    {"config.json", "quantize_config.json", "quant_config.json", "hf_quant_config.json", "model.safetensors",
     "model.safetensors.index.json", "1.safetensors", "2.safetensors"});

void write_tensors(const std::filesystem::path& path, const std::vector<Array>& arrays) {
  std::vector<detail::TensorHeader> headers;
  headers.reserve(arrays.size());
  for (const Array& array : arrays) headers.push_back({array.name, array.type, array.shape});
  const detail::File file = detail::File::unnamed(path.parent_path(), path);
  detail::SafetensorsWriter writer(file, headers);
  for (std::size_t index = 0; index < arrays.size(); ++index) {
    const std::string bytes = arrays[index].bytes(headers[index].element_bits());
    writer.write(arrays[index].name, std::as_bytes(std::span(bytes)));
  }
  file.name_as(path);
}

}  // namespace

void write_model(const std::vector<Section>& sections, const std::filesystem::path& folder) {
  create_directories(folder);
  for (const auto& [name, text] : sections) {
    if (std::ranges::count(file_names, name) == 0) continue;
    if (name.ends_with(".safetensors")) {
      write_tensors(folder / name, read_arrays(text));
    } else {
      std::ofstream(folder / name) << text;
    }
  }
}

}  // namespace garfish::fuzzing
