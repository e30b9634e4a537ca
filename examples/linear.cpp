// Quantizes a matrix to 4 bits and multiplies by it, from C++, on the GPU if there is one.

#include <cstdlib>
#include <garfish/garfish.hpp>
#include <iostream>

using garfish::Buffer;
using garfish::DType;
using garfish::Matrix;

int main() try {
  constexpr std::int64_t batch = 2;
  constexpr std::int64_t tokens = 5;
  constexpr std::int64_t outputs = 512;
  constexpr std::int64_t inputs = 1024;
  constexpr std::size_t bf16_size = 2;
  const auto device = garfish::Device::preferred();

  const Buffer dense_memory(outputs * inputs * bf16_size, device);
  const Matrix dense(dense_memory.data(), DType::bf16, {outputs, inputs}, device);
  garfish::fill_random(dense, 0.02F, 1);

  const garfish::Weights weights =
      garfish::quantize(dense, garfish::Scheme::parse("w4a16"), garfish::QuantizeMethod::search);
  const garfish::Linear layer(weights, DType::bf16, device);

  const Buffer x_memory(batch * tokens * inputs * bf16_size, device);
  const Buffer y_memory(batch * tokens * outputs * bf16_size, device);
  const Buffer workspace(layer.workspace_size(batch * tokens), device);
  const Matrix x(x_memory.data(), DType::bf16, {batch, tokens, inputs}, device);
  const Matrix y(y_memory.data(), DType::bf16, {batch, tokens, outputs}, device);
  garfish::fill_random(x, 1.0F, 2);

  layer.forward(x, y, workspace.bytes());
  garfish::synchronize(device);

  const garfish::Verification result = garfish::verify(layer, weights, batch * tokens);
  std::cout << device.description() << ": " << dense_memory.size() << " bytes of weights packed into "
            << layer.spec().packed_size() << "; the layer " << (result.passed ? "matches" : "differs from")
            << " the reference\n";
  return result.passed ? EXIT_SUCCESS : EXIT_FAILURE;
} catch (const garfish::Error& error) {
  std::cerr << "error: " << error.what() << '\n';
  return EXIT_FAILURE;
}
