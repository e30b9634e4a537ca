#pragma once

namespace garfish::detail {

struct Quantization;

namespace cpu {

void quantize(const Quantization& job);

}  // namespace cpu
}  // namespace garfish::detail
