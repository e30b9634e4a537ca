#include "diagnostics/floor.hpp"

#include "devices/backends.hpp"

namespace garfish::detail {

std::optional<Floor> floor_of(const LayerSpec& spec, Device device) {
  const std::optional<DeviceRates> rates = backend_of(device).timer().rates();
  if (!rates || spec.activation_dtype == DType::f32) return std::nullopt;
  const PackedLayout layout(spec);
  const auto weights = static_cast<double>(spec.outputs * spec.inputs);
  const auto groups = static_cast<double>(spec.scheme.scale_rows(spec.outputs) * layout.groups());
  const double group_bytes = has_integer_codes(spec.scheme) || spec.scheme.is_dense()
                                 ? static_cast<double>(layout.record_bytes) / tile_channels
                                 : bit_width(spec.scale_dtype) / 8.0;
  const double rate = rates->operations_per_us * (rounds_to_fp8(spec.scheme.input_rounding) ? 2 : 1);
  return Floor{(weights * spec.scheme.weight_bits() / 8 + groups * group_bytes) / rates->bytes_per_us,
               2 * weights / rate};
}

}  // namespace garfish::detail
