// Two 4-bit layers split over the ranks of an MPI job, and a check against the whole layers:
//
//   mpirun -n 4 tensor_parallel_mlp [cpu]
//
// The first layer is cut along its outputs, so each rank's slice of the hidden values is just what its shard
// of the second takes. Only the second needs a sum. An activation function would act on each slice alone.

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <garfish/garfish.hpp>
#include <garfish/mpi.hpp>
#include <iostream>
#include <vector>

namespace {

using garfish::Axis;
using garfish::Buffer;
using garfish::Device;
using garfish::DType;
using garfish::Linear;
using garfish::Matrix;

constexpr std::int64_t tokens = 5;
constexpr std::int64_t width = 512;
constexpr std::int64_t hidden = 1536;

struct Activations {
  Activations(std::int64_t columns, Device device, DType dtype = DType::bf16)
      : memory(tokens * columns * garfish::bit_width(dtype) / 8, device),
        view(memory.data(), dtype, {tokens, columns}, device) {}

  Buffer memory;
  Matrix view;
};

std::vector<float> read(const Matrix& matrix) {
  const Activations floats(matrix.columns, matrix.device, DType::f32);
  garfish::convert(matrix, floats.view);
  std::vector<float> values(tokens * matrix.columns);
  garfish::copy(values.data(), Device::cpu(), floats.memory.data(), matrix.device, floats.memory.size());
  return values;
}

std::vector<float> run_mlp(const garfish::Communicator& communicator) {
  const Device device = communicator.device();
  const auto own_layer = [&](const garfish::LayerSpec& spec, Axis axis) {
    const garfish::Weights whole = garfish::sample_weights(spec, Device::cpu());
    return Linear(garfish::shard(whole, axis, communicator.rank(), communicator.ranks()), DType::bf16,
                  device);
  };
  const garfish::Scheme scheme = garfish::Scheme::parse("w4a16");
  const Linear up = own_layer({.scheme = scheme, .outputs = hidden, .inputs = width}, Axis::outputs);
  const Linear down =
      own_layer({.scheme = scheme, .outputs = width, .inputs = hidden, .has_bias = true}, Axis::inputs);

  const Activations x(width, device);
  const Activations slice(up.spec().outputs, device);
  const Activations y(width, device);
  const Buffer workspace(std::max(up.workspace_size(tokens), down.workspace_size(tokens)), device);
  garfish::fill_random(x.view, 1.0F, 1);

  up.forward(x.view, slice.view, workspace.bytes());
  communicator.forward(down, slice.view, y.view, workspace.bytes());
  garfish::synchronize(device);
  communicator.check();
  return read(y.view);
}

double relative_error(const std::vector<float>& values, const std::vector<float>& expected) {
  double error = 0;
  double norm = 0;
  for (std::size_t index = 0; index < values.size(); ++index) {
    error = std::hypot(error, values[index] - expected[index]);
    norm = std::hypot(norm, expected[index]);
  }
  return error / norm;
}

/// The ranks of a node take its GPUs in turn.
Device own_device() {
  MPI_Comm node = MPI_COMM_NULL;
  int rank_in_node = 0;
  MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
  MPI_Comm_rank(node, &rank_in_node);
  MPI_Comm_free(&node);
  int gpus = 0;
  for (const garfish::Component& component : garfish::components())
    gpus += component.available && component.name.starts_with("GPU ") ? 1 : 0;
  return gpus > 0 ? Device::cuda(rank_in_node % gpus) : Device::cpu();
}

bool matches_whole_layers(Device device) {
  const garfish::Communicator communicator(garfish::mpi_group(), device, tokens, width);
  const garfish::Communicator alone(garfish::Group{}, device, tokens, width);
  const double error = relative_error(run_mlp(communicator), run_mlp(alone));
  const bool matches = error < 1.0 / 128;  // Each part is rounded to the 8 bits of bf16, and so is the sum.
  if (communicator.rank() == 0 || !matches) {
    std::cout << "Ranks: " << communicator.ranks() << ", on " << device.description()
              << ". Transport: " << communicator.description() << ".\nThe result "
              << (matches ? "matches" : "differs from")
              << " that of the whole layers, with a relative error of " << error << '\n';
  }
  return matches;
}

}  // namespace

int main(int count, char** arguments) {
  MPI_Init(&count, &arguments);
  int status = EXIT_FAILURE;
  try {
    if (matches_whole_layers(count > 1 ? Device::parse(arguments[1]) : own_device())) status = EXIT_SUCCESS;
  } catch (const garfish::Error& error) {
    std::cerr << "error: " << error.what() << '\n';
    MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
  }
  MPI_Finalize();
  return status;
}
