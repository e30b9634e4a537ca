#include "garfish/tensor_file.hpp"

#include "checkpoint/atomic_output.hpp"
#include "checkpoint/safetensors.hpp"
#include "checkpoint/safetensors_writer.hpp"
#include "core/matrix_checks.hpp"

namespace garfish {

struct detail::TensorFileOutput {
  TensorFileOutput(const Path& path, std::vector<TensorHeader> tensors, IfExists if_exists)
      : target(path, if_exists), writer(target.file(), std::move(tensors)) {}

  AtomicFile target;
  SafetensorsWriter writer;
};

TensorFile TensorFile::open(const std::filesystem::path& path) {
  return TensorFile(std::make_shared<const detail::TensorMap>(detail::TensorMap::read(path)));
}

std::vector<std::string> TensorFile::names() const {
  return tensors_->names();
}

bool TensorFile::contains(std::string_view name) const {
  return tensors_->find(name) != nullptr;
}

Tensor TensorFile::read(std::string_view name) const {
  return tensors_->at(name).map_floats();
}

TensorFileWriter::TensorFileWriter(const std::filesystem::path& path, const std::vector<TensorSpec>& tensors,
                                   IfExists if_exists) {
  std::vector<detail::TensorHeader> headers;
  headers.reserve(tensors.size());
  for (const TensorSpec& spec : tensors)
    headers.push_back({spec.name, detail::stored_type(spec.dtype), spec.shape});
  output_ = std::make_unique<detail::TensorFileOutput>(path, std::move(headers), if_exists);
}

TensorFileWriter::~TensorFileWriter() = default;

void TensorFileWriter::write(std::string_view name, const ConstMatrix& values) {
  detail::require(output_ != nullptr, "the file has been committed already");
  detail::check_matrix("the tensor", values, values.rows, values.columns, values.device);
  const Buffer on_host(values.device.is_cuda() ? detail::extent_bytes(values) : 0, Device::cpu());
  ConstMatrix local = values;
  if (values.device.is_cuda()) {
    copy(on_host.data(), Device::cpu(), values.data, values.device, on_host.size());
    local.data = on_host.data();
    local.device = Device::cpu();
  }
  output_->writer.write(name, local);
}

void TensorFileWriter::commit() {
  detail::require(output_ != nullptr, "the file has been committed already");
  output_->writer.check_complete();
  output_->target.commit();
  output_.reset();
}

}  // namespace garfish
