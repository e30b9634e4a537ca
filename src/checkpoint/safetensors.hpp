#pragma once

#include <bit>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <ranges>
#include <string>
#include <string_view>
#include <vector>

#include "files/file.hpp"
#include "garfish/tensor_file.hpp"

namespace garfish::detail {

static_assert(std::endian::native == std::endian::little, "Tensors are used as the files store them.");

using Shape = std::vector<std::int64_t>;

inline constexpr std::size_t max_tensor_rank = 16;
inline constexpr std::size_t max_tensor_name = 1024;
/// The key in a header that is not a tensor.
inline constexpr std::string_view metadata_key = "__metadata__";

/// "[2, 3]", which is also its JSON.
std::string to_string(const Shape& shape);

/// How safetensors spells f32, f16 or bf16.
std::string stored_type(DType dtype);

/// What a safetensors header says of one tensor, apart from its place.
struct TensorHeader {
  std::string name;
  std::string type;  ///< As the format spells it, such as "BF16" or "I32".
  Shape shape;

  /// Throws if the type is unknown.
  [[nodiscard]] int element_bits() const;
  /// Throws unless the name, the type and the shape are valid and within the limits.
  [[nodiscard]] std::int64_t byte_count() const;
};

/// Distances in elements. A vector counts as one column.
struct Strides {
  std::int64_t row;
  std::int64_t column;
};

struct StoredTensor : TensorHeader {
  std::shared_ptr<const File> file;
  std::int64_t offset = 0;  ///< From the start of the file.
  /// Only a view has them, and only if its elements are not in order there. See tensor_views.hpp.
  std::optional<Strides> strides = {};

  /// Each call maps the tensor anew, so that memory is given back as soon as a user has finished with it.
  /// A view with strides is copied, so the result is always contiguous.
  [[nodiscard]] std::shared_ptr<const std::byte> map() const;
  /// A copy of its bytes, which for a small tensor is cheaper.
  [[nodiscard]] std::string read() const;
  /// These two throw unless it holds F32, F16 or BF16.
  [[nodiscard]] DType float_dtype() const;
  [[nodiscard]] Tensor map_floats() const { return map_as(float_dtype()); }
  /// `dtype` is that of its elements.
  [[nodiscard]] Tensor map_as(DType dtype) const;

  /// Throws "'FILE': tensor 'NAME' COMPLAINT".
  [[noreturn]] void reject(ErrorCode code, std::string_view complaint) const;
};

/// Tensors by name.
class TensorMap {
 public:
  using Entries = std::map<std::string, StoredTensor, std::less<>>;

  /// `source` is the file or folder that they are in.
  TensorMap(Path source, Entries entries) : source_(std::move(source)), entries_(std::move(entries)) {}

  /// Reads a file's header, and checks that its tensors cover the rest of the file exactly.
  static TensorMap read(const Path& path);

  [[nodiscard]] const Path& source() const { return source_; }
  [[nodiscard]] const Entries& entries() const { return entries_; }
  /// In natural order.
  [[nodiscard]] std::vector<std::string> names() const;
  /// Those that hold the tensors, sorted.
  [[nodiscard]] std::vector<Path> files() const;
  /// Null if absent.
  [[nodiscard]] const StoredTensor* find(std::string_view name) const;
  [[nodiscard]] const StoredTensor& at(std::string_view name) const;
  /// The entries whose names start with `layer` and a dot.
  [[nodiscard]] std::ranges::subrange<Entries::const_iterator> under(std::string_view layer) const;

 private:
  Path source_;
  Entries entries_;
};

}  // namespace garfish::detail
