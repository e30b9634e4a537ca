#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "garfish/export.h"
#include "garfish/matrix.hpp"

namespace garfish {

namespace detail {
class TensorMap;
struct TensorFileOutput;
}  // namespace detail

/// A tensor, mapped from a file for as long as a copy of `owner` lives.
struct Tensor {
  std::vector<std::int64_t> shape;
  ConstMatrix matrix;  ///< The last dimension gives the columns. A scalar is [1,1].
  std::shared_ptr<const void> owner;
};

/// The tensors of a safetensors file, or of all the shards of a model. Cheap to copy, and safe to share
/// between threads. The files must not be changed in place while it is in use.
class GARFISH_API TensorFile {
 public:
  /// Reads and checks the header alone.
  static TensorFile open(const std::filesystem::path& path);

  /// Every tensor, of any type, in alphabetical order except that numbers ascend.
  [[nodiscard]] std::vector<std::string> names() const;
  [[nodiscard]] bool contains(std::string_view name) const;
  /// The files that hold the tensors.
  [[nodiscard]] std::vector<std::filesystem::path> files() const;
  /// Throws if there is no such tensor, or if it is not of f32, f16 or bf16.
  [[nodiscard]] Tensor read(std::string_view name) const;
  /// The same for a tensor of int32, int64, int8 or uint8. Booleans come as uint8.
  [[nodiscard]] Tensor read_integers(std::string_view name) const;

 private:
  friend class Checkpoint;
  explicit TensorFile(std::shared_ptr<const detail::TensorMap> tensors) : tensors_(std::move(tensors)) {}

  std::shared_ptr<const detail::TensorMap> tensors_;
};

/// What to do about an output that exists already.
enum class IfExists : std::int32_t { fail = 0, replace = 1 };

struct TensorSpec {
  std::string name;
  DType dtype = DType::f32;  ///< f32, f16 or bf16.
  std::vector<std::int64_t> shape;
};

/// Writes a safetensors file a tensor at a time. Nothing appears at `path` before `commit`.
class GARFISH_API TensorFileWriter {
 public:
  /// `sources` are the files that it is made from. It never replaces one of them, by whatever name, and gets
  /// no permission that one of them lacks.
  TensorFileWriter(const std::filesystem::path& path, const std::vector<TensorSpec>& tensors,
                   IfExists if_exists = IfExists::fail,
                   const std::vector<std::filesystem::path>& sources = {});
  TensorFileWriter(const TensorFileWriter&) = delete;
  TensorFileWriter(TensorFileWriter&&) = delete;
  TensorFileWriter& operator=(const TensorFileWriter&) = delete;
  TensorFileWriter& operator=(TensorFileWriter&&) = delete;
  ~TensorFileWriter();

  /// Stores one of the tensors, in any order, from a contiguous matrix of its type and size. A matrix on a
  /// GPU is read after the work on the default stream.
  void write(std::string_view name, const ConstMatrix& values);

  /// Puts the file in place, once every tensor has been written.
  void commit();

 private:
  std::unique_ptr<detail::TensorFileOutput> output_;
};

}  // namespace garfish
