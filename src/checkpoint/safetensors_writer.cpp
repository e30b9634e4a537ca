#include "checkpoint/safetensors_writer.hpp"

#include <algorithm>
#include <functional>
#include <numeric>

#include "core/matrix_checks.hpp"
#include "core/sizes.hpp"
#include "files/json.hpp"

namespace garfish::detail {

std::int64_t total_bytes(const std::vector<TensorHeader>& tensors) {
  return std::transform_reduce(tensors.begin(), tensors.end(), std::int64_t{0}, std::plus(),
                               std::mem_fn(&TensorHeader::byte_count));
}

SafetensorsWriter::SafetensorsWriter(const File& file, std::vector<TensorHeader> tensors) : file_(&file) {
  // With the widest elements first and the header padded, every tensor is aligned to its own type.
  std::ranges::stable_sort(tensors, std::greater(), &TensorHeader::element_bits);
  std::string header = concat("{\"", metadata_key, R"(":{"format":"pt"})");  // transformers asks for this.
  std::int64_t begin = 0;
  for (const TensorHeader& tensor : tensors) {
    const std::int64_t end = checked_sum(begin, tensor.byte_count());
    const bool is_new =
        declarations_.emplace(tensor.name, Declaration{tensor.type, begin, end - begin}).second;
    require(is_new && tensor.name != metadata_key, "the tensor name ", detail::quoted(tensor.name),
            " is taken");
    header += concat(",", json_string(tensor.name), R"(:{"dtype":")", tensor.type, R"(","shape":)",
                     to_string(tensor.shape), R"(,"data_offsets":)", to_string({begin, end}), "}");
    begin = end;
  }
  header += '}';
  header.resize(round_up(header.size(), 8), ' ');
  const std::int64_t length = std::ssize(header);
  require(length <= max_json_bytes, tensors.size(),
          " tensors are too many for one file: they need a header past the limit of ", max_json_bytes,
          " bytes");
  file.write(0, std::as_bytes(std::span(&length, 1)));
  file.write(sizeof length, header);
  data_start_ = std::int64_t{sizeof length} + length;
}

SafetensorsWriter::Declaration& SafetensorsWriter::declaration(std::string_view name) {
  const auto entry = declarations_.find(name);
  require(entry != declarations_.end(), "tensor ", detail::quoted(name), " was not declared");
  return entry->second;
}

SafetensorsWriter::Declaration& SafetensorsWriter::declaration(std::string_view name, std::int64_t size) {
  Declaration& target = declaration(name);
  require(target.size == size, "tensor ", detail::quoted(name), " was declared with ", target.size,
          " bytes, not ", size);
  return target;
}

void SafetensorsWriter::write(std::string_view name, std::span<const std::byte> bytes) {
  Declaration& target = declaration(name, std::ssize(bytes));
  file_->write(data_start_ + target.offset, bytes);
  target.written = true;
}

void SafetensorsWriter::write(std::string_view name, const ConstMatrix& values) {
  const std::string role = concat("tensor ", detail::quoted(name));
  check_matrix(role, values, values.rows, values.columns, Device::cpu());
  require((values.columns <= 1 || values.column_stride == 1) &&
              (values.rows <= 1 || values.row_stride == values.columns),
          role, " must be contiguous");
  const std::span bytes = extent_of(values);
  const std::string& type = declaration(name, std::ssize(bytes)).type;
  require(type == stored_type(values.dtype), role, " was declared as ", type);
  write(name, bytes);
}

void SafetensorsWriter::write_slice(std::string_view name, std::int64_t index,
                                    std::span<const std::byte> bytes) {
  Declaration& target = declaration(name);
  require((index + 1) * std::ssize(bytes) <= target.size, "tensor ", detail::quoted(name),
          " was declared with only ", target.size, " bytes");
  file_->write(data_start_ + target.offset + index * std::ssize(bytes), bytes);
  target.sliced_bytes += std::ssize(bytes);
  target.written = target.sliced_bytes == target.size;
}

void SafetensorsWriter::copy(const StoredTensor& tensor) {
  if (tensor.strides) {
    write(tensor.name, std::span(tensor.map().get(), tensor.byte_count()));
    return;
  }
  Declaration& target = declaration(tensor.name, tensor.byte_count());
  file_->copy(data_start_ + target.offset, *tensor.file, tensor.offset, target.size);
  target.written = true;
}

void SafetensorsWriter::check_complete() const {
  for (const auto& [name, target] : declarations_) {
    require(target.written, "tensor ", detail::quoted(name), " has not been written");
  }
}

}  // namespace garfish::detail
