// An input that starts with a brace is a header, a line break and the data. Any other is a whole file.

#include <algorithm>
#include <fstream>
#include <vector>

#include "garfish/tensor_file.hpp"
#include "garfish/weights.hpp"
#include "harness.hpp"

namespace garfish::fuzzing {
namespace {

std::string file_of(std::string_view input) {
  if (!input.starts_with('{')) return std::string(input);
  const std::size_t length = std::min(input.find('\n'), input.size());
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) +
         std::string(input).erase(length, 1);
}

}  // namespace

void fuzz(std::string_view input) {
  const std::filesystem::path path = fresh_folder() / "tensors.safetensors";
  std::ofstream(path) << file_of(input);
  const TensorFile file = TensorFile::open(path);
  for (const std::string& name : file.names()) {
    expect(file.contains(name), "a file contains what it lists");
    const Tensor tensor = file.read(name);
    const ConstMatrix& stored = tensor.matrix;
    const std::int64_t count = stored.rows * stored.columns;
    expect(count >= 0 && count < std::ssize(input), "a tensor is smaller than its file");
    std::vector<float> values(count);
    convert(stored, {values.data(), DType::f32, {stored.rows, stored.columns}});
  }
}

}  // namespace garfish::fuzzing
