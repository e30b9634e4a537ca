#include "checkpoint/safetensors.hpp"

#include <algorithm>
#include <array>
#include <set>
#include <utility>

#include "checkpoint/names.hpp"
#include "checkpoint/tensor_views.hpp"
#include "core/elements.hpp"
#include "core/sizes.hpp"
#include "files/json.hpp"

namespace garfish::detail {
namespace {

constexpr auto element_types = std::to_array<std::pair<std::string_view, int>>({
    {"BF16", 16},   {"F16", 16},        {"F32", 32},        {"F64", 64},    {"C64", 64},    {"BOOL", 8},
    {"U8", 8},      {"I8", 8},          {"U16", 16},        {"I16", 16},    {"U32", 32},    {"I32", 32},
    {"U64", 64},    {"I64", 64},        {"F8_E4M3", 8},     {"F4", 4},      {"F8_E5M2", 8}, {"F8_E8M0", 8},
    {"F6_E2M3", 6}, {"F8_E4M3FNUZ", 8}, {"F8_E5M2FNUZ", 8}, {"F6_E3M2", 6},
});

constexpr std::int64_t length_bytes = sizeof(std::uint64_t);

[[noreturn]] void fail_truncated(const File& file, std::uint64_t least_size) {
  fail(ErrorCode::invalid_file, shown(file.path()), " is truncated: it has ", file.size(),
       " bytes but needs at least ", least_size, "; download or copy it again");
}

std::string read_header_text(const File& file) {
  if (file.size() <= length_bytes) fail_truncated(file, length_bytes + 2);
  const std::string start = file.read(0, length_bytes + 1);
  if (start.back() != '{') fail(ErrorCode::invalid_file, shown(file.path()), " is not a safetensors file");
  const auto length = load<std::uint64_t>(start.data());
  if (std::cmp_greater(length, max_json_bytes)) {
    fail(ErrorCode::unsupported, shown(file.path()), " has a header of ", length,
         " bytes, past the limit of ", max_json_bytes);
  }
  if (std::cmp_greater(length, file.size() - length_bytes)) fail_truncated(file, length_bytes + length);
  return file.read(length_bytes, static_cast<std::int64_t>(length));
}

Shape integers(const Json& list) {
  if (!list.is_present()) list.reject(ErrorCode::invalid_file, "is missing");
  Shape values;
  for (const Json& element : list.elements()) values.push_back(element.integer());
  return values;
}

StoredTensor read_entry(const std::string& name, const Json& entry, const std::shared_ptr<const File>& file,
                        std::int64_t data_start) {
  StoredTensor tensor{{name, entry["dtype"].string(), integers(entry["shape"])}, file};
  const Shape range = integers(entry["data_offsets"]);
  std::int64_t size = 0;
  try {
    size = tensor.byte_count();
  } catch (const Error& error) {
    tensor.reject(ErrorCode::invalid_file, concat("is invalid: ", error.what()));
  }
  std::int64_t end = 0;
  if (range.size() != 2 || range[0] < 0 || range[1] < range[0] || range[1] - range[0] != size ||
      __builtin_add_overflow(data_start, range[1], &end)) {
    tensor.reject(ErrorCode::invalid_file, concat("has offsets that do not span the ", size, " bytes of ",
                                                  tensor.type, " ", to_string(tensor.shape)));
  }
  tensor.offset = end - size;
  return tensor;
}

void check_coverage(const TensorMap::Entries& entries, const File& file, std::int64_t data_start) {
  std::vector<const StoredTensor*> tensors;
  for (const auto& [name, tensor] : entries) tensors.push_back(&tensor);
  std::ranges::sort(tensors, {}, [](const StoredTensor* tensor) {
    return std::pair(tensor->offset, tensor->byte_count());
  });
  std::int64_t end = data_start;
  for (const StoredTensor* tensor : tensors) {
    if (tensor->offset != end) {
      tensor->reject(ErrorCode::invalid_file, tensor->offset < end ? "overlaps another" : "follows a gap");
    }
    end += tensor->byte_count();
  }
  if (end > file.size()) fail_truncated(file, end);
  if (end < file.size()) {
    fail(ErrorCode::invalid_file, shown(file.path()), " has ", file.size() - end,
         " bytes after its last tensor");
  }
}

}  // namespace

std::string to_string(const Shape& shape) {
  std::string text;
  for (const std::int64_t size : shape) text += concat(text.empty() ? "" : ", ", size);
  return concat("[", text, "]");
}

std::string stored_type(DType dtype) {
  switch (dtype) {
    case DType::f32: return "F32";
    case DType::f16: return "F16";
    case DType::bf16: return "BF16";
    default: fail(ErrorCode::invalid_argument, "a tensor is ", name(dtype), " but must be f32, f16 or bf16");
  }
}

int TensorHeader::element_bits() const {
  for (const auto& [spelling, bits] : element_types) {
    if (spelling == type) return bits;
  }
  fail(ErrorCode::invalid_argument, "the type ", detail::quoted(type), " is unknown");
}

std::int64_t TensorHeader::byte_count() const {
  require(name.size() <= max_tensor_name, "a name is longer than the limit of ", max_tensor_name, " bytes");
  require(shape.size() <= max_tensor_rank, "a shape has more than ", max_tensor_rank, " dimensions");
  std::int64_t bits = element_bits();
  for (const std::int64_t size : shape) {
    require(size >= 0, "a shape has the negative dimension ", size);
    bits = checked_product(bits, size);
  }
  require(bits % 8 == 0, "a tensor of ", type, " does not fill whole bytes");
  return bits / 8;
}

std::shared_ptr<const std::byte> StoredTensor::map() const {
  return strides ? gather(*this) : file->map(offset, byte_count());
}

std::string StoredTensor::read() const {
  if (!strides) return file->read(offset, byte_count());
  return {reinterpret_cast<const char*>(map().get()), static_cast<std::size_t>(byte_count())};
}

DType StoredTensor::float_dtype() const {
  for (const DType dtype : {DType::f32, DType::f16, DType::bf16}) {
    if (type == stored_type(dtype)) return dtype;
  }
  reject(ErrorCode::unsupported, concat("is ", type, " but must be F32, F16 or BF16"));
}

void StoredTensor::reject(ErrorCode code, std::string_view complaint) const {
  fail(code, shown(file->path()), ": tensor ", detail::quoted(name), " ", complaint);
}

Tensor StoredTensor::map_as(DType dtype) const {
  const std::shared_ptr<const std::byte> bytes = map();
  return {shape, ConstMatrix(bytes.get(), dtype, shape.empty() ? Shape{1} : shape), bytes};
}

TensorMap TensorMap::read(const Path& path) {
  const auto file = std::make_shared<const File>(File::open(path));
  const std::string text = read_header_text(*file);
  const std::int64_t data_start = length_bytes + std::ssize(text);
  Entries entries;
  for (const auto& [name, entry] : Json::parse(text, path).members()) {
    if (name != metadata_key) entries.emplace(name, read_entry(name, entry, file, data_start));
  }
  check_coverage(entries, *file, data_start);
  return {path, std::move(entries)};
}

std::vector<std::string> TensorMap::names() const {
  std::vector<std::string> result;
  for (const auto& [name, tensor] : entries_) result.push_back(name);
  sort_naturally(result);
  return result;
}

std::vector<Path> TensorMap::files() const {
  std::set<Path> paths;
  for (const auto& [name, tensor] : entries_) paths.insert(tensor.file->path());
  return {paths.begin(), paths.end()};
}

const StoredTensor* TensorMap::find(std::string_view name) const {
  const auto entry = entries_.find(name);
  return entry == entries_.end() ? nullptr : &entry->second;
}

const StoredTensor& TensorMap::at(std::string_view name) const {
  const StoredTensor* tensor = find(name);
  if (tensor == nullptr)
    fail(ErrorCode::invalid_file, shown(source_), " lacks the tensor ", detail::quoted(name));
  return *tensor;
}

std::ranges::subrange<TensorMap::Entries::const_iterator> TensorMap::under(std::string_view layer) const {
  static_assert('.' + 1 == '/');
  return {entries_.lower_bound(concat(layer, ".")), entries_.lower_bound(concat(layer, "/"))};
}

}  // namespace garfish::detail
