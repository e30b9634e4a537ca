#include "garfish/tensor_file.hpp"

#include "checkpoint/safetensors.hpp"
#include "checkpoint/safetensors_writer.hpp"
#include "core/matrix_checks.hpp"
#include "devices/backends.hpp"
#include "files/atomic_output.hpp"

namespace garfish {

struct detail::TensorFileOutput {
  TensorFileOutput(const Path& path, std::vector<TensorHeader> tensors, IfExists if_exists,
                   const std::vector<Path>& sources)
      : target(path, if_exists, sources), writer(target.file(), std::move(tensors)) {}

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

std::vector<std::filesystem::path> TensorFile::files() const {
  return tensors_->files();
}

Tensor TensorFile::read(std::string_view name) const {
  return tensors_->at(name).map_floats();
}

Tensor TensorFile::read_integers(std::string_view name) const {
  const detail::StoredTensor& tensor = tensors_->at(name);
  if (tensor.type == "I32") return tensor.map_as(DType::int32);
  if (tensor.type == "I64") return tensor.map_as(DType::int64);
  if (tensor.type == "I8") return tensor.map_as(DType::int8);
  if (tensor.type == "U8" || tensor.type == "BOOL") return tensor.map_as(DType::uint8);
  tensor.reject(ErrorCode::unsupported,
                detail::concat("is ", tensor.type, " but must be I32 or I64, or else I8, U8 or BOOL"));
}

TensorFileWriter::TensorFileWriter(const std::filesystem::path& path, const std::vector<TensorSpec>& tensors,
                                   IfExists if_exists, const std::vector<std::filesystem::path>& sources) {
  std::vector<detail::TensorHeader> headers;
  headers.reserve(tensors.size());
  for (const TensorSpec& spec : tensors)
    headers.push_back({spec.name, detail::stored_type(spec.dtype), spec.shape});
  output_ = std::make_unique<detail::TensorFileOutput>(path, std::move(headers), if_exists, sources);
}

TensorFileWriter::~TensorFileWriter() = default;

void TensorFileWriter::write(std::string_view name, const ConstMatrix& values) {
  detail::require(output_ != nullptr, "the file has been committed already");
  detail::check_matrix("the tensor", values, values.rows, values.columns, values.device);
  ConstMatrix local = values;
  const Buffer on_host = values.device.is_cuda() ? detail::move_to(local, Device::cpu(), nullptr) : Buffer();
  output_->writer.write(name, local);
}

void TensorFileWriter::commit() {
  detail::require(output_ != nullptr, "the file has been committed already");
  output_->writer.check_complete();
  output_->target.commit();
  output_.reset();
}

}  // namespace garfish
