#include "garfish/device.hpp"

#include <cstring>

#include "core/errors.hpp"
#include "core/matrix_checks.hpp"
#include "core/sizes.hpp"
#include "cpu/backend.hpp"
#include "devices/backends.hpp"
#include "weights/fields.hpp"

#if GARFISH_WITH_CUDA
#include "cuda/backend.hpp"
#endif

namespace garfish {
namespace {

[[maybe_unused]] constexpr std::string_view built_without_cuda =
    "this build has no CUDA back end; build Garfish with nvcc 13 or later";

/// A shard's view has gaps between its rows or columns, where the other shards lie. If the gaps are large,
/// this copies a view on the host without them, and points the view at the copy.
Buffer close_gaps(ConstMatrix& view) {
  constexpr std::int64_t line_alignment = 16;
  const bool is_transposed = view.column_stride > view.row_stride;
  ConstMatrix lines = is_transposed ? view.transposed() : view;
  const int bits = bit_width(view.dtype);
  if (lines.rows < 2 || lines.columns == 0 || lines.row_stride * bits % 8 != 0) return {};
  const std::size_t size = detail::extent_bytes(detail::block_of(lines, {0, 1}, {0, lines.columns}));
  const std::int64_t old_pitch = lines.row_stride * bits / 8;
  const std::int64_t pitch = detail::round_up(static_cast<std::int64_t>(size), line_alignment);
  if (4 * pitch > 3 * old_pitch) return {};

  Buffer closed(lines.rows * pitch, Device::cpu());
  for (std::int64_t line = 0; line < lines.rows; ++line)
    std::memcpy(closed.data() + line * pitch, static_cast<const std::byte*>(lines.data) + line * old_pitch,
                size);
  lines.data = closed.data();
  lines.row_stride = pitch * 8 / bits;
  view = is_transposed ? lines.transposed() : lines;
  return closed;
}

}  // namespace

const detail::Backend& detail::backend_of(Device device) {
  if (!device.is_cuda()) return cpu::backend();
#if GARFISH_WITH_CUDA
  return gpu::backend(device.index());
#else
  fail(ErrorCode::unavailable, "cannot use ", device.name(), ": ", built_without_cuda);
#endif
}

Device Device::preferred() {
#if GARFISH_WITH_CUDA
  if (const std::optional<int> index = detail::gpu::first_usable_device()) return cuda(*index);
#endif
  return cpu();
}

std::string Device::description() const {
  return detail::backend_of(*this).description();
}

Buffer::Buffer(std::size_t size, Device device) : size_(size), device_(device) {
  const detail::Backend& backend = detail::backend_of(device);
  if (size > 0) memory_ = backend.memory().allocate(size);
}

void copy(void* to, Device to_device, const void* from, Device from_device, std::size_t size, Stream stream) {
  if (size == 0) return;
  detail::require(to != nullptr && from != nullptr, "cannot copy from or to a null pointer");
  const detail::Backend& backend = detail::backend_of(to_device.is_cuda() ? to_device : from_device);
  backend.memory().copy(to, from, size, stream);
  backend.memory().synchronize(stream);
}

Buffer detail::move_to(ConstMatrix& view, Device target, Stream stream) {
  if (view.data == nullptr) return {};
  const Buffer closed = view.device.is_cuda() ? Buffer() : close_gaps(view);
  Buffer buffer(extent_bytes(view), target);
  copy(buffer.data(), target, view.data, view.device, buffer.size(), stream);
  view.data = buffer.data();
  view.device = target;
  return buffer;
}

void synchronize(Device device, Stream stream) {
  detail::backend_of(device).memory().synchronize(stream);
}

std::vector<Component> components() {
  std::vector<Component> result{{"CPU back end", true, Device::cpu().description()}};
#if GARFISH_WITH_CUDA
  for (Component& component : detail::gpu::components()) result.push_back(std::move(component));
#else
  for (const char* name : {"CUDA back end", "CUDA driver", "GPU", "cuBLASLt", "NCCL"}) {
    result.push_back({name, false, std::string(built_without_cuda)});
  }
#endif
  return result;
}

const char* version() {
  return GARFISH_VERSION;
}

}  // namespace garfish
