// Usage: cpu_vs_ggml [M...]
// Compares untuned W4A16 on the CPU with ggml's Q4_0, on the four layers of a Llama 3 8B block. ggml runs
// once for each type of buffer in which it can keep those weights; llama.cpp takes the first. All use every
// core that this process may run on, and rotate through copies of the weights. Each time is the median over
// rounds in which they take turns, so that a change in the machine's load reaches all.

#include <ggml-alloc.h>
#include <ggml-backend.h>
#include <ggml-cpp.h>
#include <ggml.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <exception>
#include <functional>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "garfish/garfish.hpp"

namespace garfish {
namespace {

constexpr std::array<std::array<std::int64_t, 2>, 4> shapes{
    {{6144, 4096}, {4096, 4096}, {28672, 4096}, {4096, 14336}}};
constexpr std::size_t copies = 3;  ///< Of each one's block, which then take over 300 MB.
constexpr int rounds = 5;

struct HostMatrix {
  HostMatrix(DType dtype, std::int64_t rows, std::int64_t columns)
      : buffer(rows * columns * bit_width(dtype) / 8, Device::cpu()),
        view(buffer.data(), dtype, {rows, columns}) {}

  [[nodiscard]] float* floats() const { return static_cast<float*>(view.data); }

  Buffer buffer;
  Matrix view;
};

/// The same Gaussian weights, as each library quantizes them.
struct Layer {
  Layer(std::int64_t outputs, std::int64_t inputs) : q4_0(outputs * ggml_row_size(GGML_TYPE_Q4_0, inputs)) {
    const HostMatrix dense(DType::f32, outputs, inputs);
    fill_random(dense.view, 0.02F, 1);
    weights = quantize(dense.view, {}, QuantizeMethod::absmax);
    ggml_quantize_chunk(GGML_TYPE_Q4_0, dense.floats(), q4_0.data(), 0, outputs, inputs, nullptr);
  }

  Weights weights;
  std::vector<std::byte> q4_0;
};

HostMatrix random_input(DType dtype, std::int64_t tokens, std::int64_t inputs) {
  HostMatrix x(dtype, tokens, inputs);
  fill_random(x.view, 1, 2);
  return x;
}

/// One library's blocks, ready for some number of tokens.
struct Contender {
  std::string name;
  std::function<void(std::size_t copy)> run;
  std::vector<HostMatrix> outputs;  ///< In f32, after a run.
  std::vector<double> ms = {};
};

class GarfishBlocks {
 public:
  explicit GarfishBlocks(const std::vector<Layer>& layers) : layers_(layers) {
    for (const Layer& layer : layers) {
      const LayerSpec spec = LayerSpec::of(layer.weights, DType::bf16);
      const std::size_t first = buffers_.size();
      for (std::vector<Linear>& block : blocks_) {
        const Buffer& packed = buffers_.emplace_back(spec.packed_size(), Device::cpu());
        if (&block == blocks_.data()) {
          pack(layer.weights, DType::bf16, packed.bytes(), Device::cpu());
        } else {
          std::ranges::copy(buffers_[first].bytes(), packed.data());
        }
        block.emplace_back(spec, packed.bytes(), Device::cpu());
      }
    }
  }

  [[nodiscard]] Contender contender(std::int64_t tokens) const {
    std::vector<HostMatrix> xs;
    std::vector<HostMatrix> ys;
    std::size_t workspace_size = 0;
    for (const Linear& layer : blocks_[0]) {
      if (!verify(layer, layers_[xs.size()].weights, tokens).passed)
        throw std::runtime_error(layer.spec().description() + " fails verification");
      xs.push_back(random_input(DType::bf16, tokens, layer.spec().inputs));
      ys.emplace_back(DType::f32, tokens, layer.spec().outputs);
      workspace_size = std::max(workspace_size, layer.workspace_size(tokens));
    }
    const auto run = [this, xs, ys, workspace = Buffer(workspace_size, Device::cpu())](std::size_t copy) {
      for (std::size_t layer = 0; layer < xs.size(); ++layer)
        blocks_[copy][layer].forward(xs[layer].view, ys[layer].view, workspace.bytes());
    };
    return {"Garfish, " + blocks_[0][0].tactic(tokens).name(), run, ys};
  }

 private:
  const std::vector<Layer>& layers_;
  std::vector<Buffer> buffers_;
  std::array<std::vector<Linear>, copies> blocks_;
};

ggml_context_ptr make_context() {
  constexpr std::size_t metadata_bytes = 1 << 20;
  return ggml_context_ptr(ggml_init({.mem_size = metadata_bytes, .mem_buffer = nullptr, .no_alloc = true}));
}

template <class Function>
Function function_of(ggml_backend_t backend, const char* name) {
  return reinterpret_cast<Function>(ggml_backend_reg_get_proc_address(
      ggml_backend_dev_backend_reg(ggml_backend_get_device(backend)), name));
}

class GgmlBlocks {
 public:
  GgmlBlocks(const std::vector<Layer>& layers, ggml_backend_t backend, ggml_backend_buffer_type_t type)
      : backend_(backend), type_(type) {
    for (std::vector<ggml_tensor*>& block : blocks_) {
      for (const auto& [outputs, inputs] : shapes)
        block.push_back(ggml_new_tensor_2d(context_.get(), GGML_TYPE_Q4_0, inputs, outputs));
    }
    buffers_.emplace_back(ggml_backend_alloc_ctx_tensors_from_buft(context_.get(), type));
    for (const std::vector<ggml_tensor*>& block : blocks_) {
      for (std::size_t layer = 0; layer < block.size(); ++layer)
        ggml_backend_tensor_set(block[layer], layers[layer].q4_0.data(), 0, layers[layer].q4_0.size());
    }
  }

  /// A block is one graph, as in llama.cpp.
  [[nodiscard]] Contender contender(std::int64_t tokens) {
    std::array<ggml_cgraph*, copies> graphs{};
    for (ggml_cgraph*& graph : graphs)
      graph = ggml_new_graph_custom(context_.get(), 4 * shapes.size(), false);
    std::vector<HostMatrix> ys;
    for (std::size_t layer = 0; layer < shapes.size(); ++layer) {
      const auto [outputs, inputs] = shapes[layer];
      ggml_tensor* x = ggml_new_tensor_2d(context_.get(), GGML_TYPE_F32, inputs, tokens);
      place(x, random_input(DType::f32, tokens, inputs));
      ys.emplace_back(DType::f32, tokens, outputs);
      for (std::size_t copy = 0; copy < copies; ++copy) {
        ggml_tensor* y = ggml_mul_mat(context_.get(), blocks_[copy][layer], x);
        place(y, ys.back());
        ggml_build_forward_expand(graphs[copy], y);
      }
    }
    const auto run = [backend = backend_, graphs](std::size_t copy) {
      if (ggml_backend_graph_compute(backend, graphs[copy]) != GGML_STATUS_SUCCESS)
        throw std::runtime_error("ggml cannot compute the block");
    };
    return {std::string("ggml, ") + ggml_backend_buft_name(type_), run, ys};
  }

 private:
  void place(ggml_tensor* tensor, const HostMatrix& matrix) {
    const Buffer& memory = memory_.emplace_back(matrix.buffer);
    buffers_.emplace_back(ggml_backend_dev_buffer_from_host_ptr(ggml_backend_get_device(backend_),
                                                                memory.data(), memory.size(), 0));
    ggml_backend_tensor_alloc(buffers_.back().get(), tensor, memory.data());
  }

  ggml_backend_t backend_;
  ggml_backend_buffer_type_t type_;
  ggml_context_ptr context_ = make_context();
  std::vector<Buffer> memory_;
  std::vector<ggml_backend_buffer_ptr> buffers_;
  std::array<std::vector<ggml_tensor*>, copies> blocks_;
};

std::vector<ggml_backend_buffer_type_t> buffer_types(ggml_backend_t backend) {
  const auto extra_types =
      function_of<ggml_backend_dev_get_extra_bufts_t>(backend, "ggml_backend_dev_get_extra_bufts");
  std::vector<ggml_backend_buffer_type_t> types;
  for (auto* type = extra_types(ggml_backend_get_device(backend)); *type != nullptr; ++type)
    types.push_back(*type);
  if (types.empty()) types.push_back(ggml_backend_get_default_buffer_type(backend));
  return types;
}

void take_turn(Contender& contender) {
  // The threads of the one before keep spinning for a while.
  std::this_thread::sleep_for(std::chrono::milliseconds(30));
  contender.run(copies - 1);
  for (std::size_t copy = 0; copy < copies; ++copy) {
    const auto start = std::chrono::steady_clock::now();
    contender.run(copy);
    contender.ms.push_back(
        std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count());
  }
}

/// The two quantizations differ by about 15% of the outputs' norm, and unrelated outputs by 141%.
void check_agreement(const Contender& one, const Contender& other) {
  for (std::size_t layer = 0; layer < shapes.size(); ++layer) {
    double squares = 0;
    double squared_differences = 0;
    for (std::size_t index = 0; index < one.outputs[layer].buffer.size() / sizeof(float); ++index) {
      const double value = one.outputs[layer].floats()[index];
      squares += value * value;
      squared_differences += std::pow(value - other.outputs[layer].floats()[index], 2);
    }
    const bool agree = std::sqrt(squared_differences / squares) < 0.2;
    if (!agree) throw std::runtime_error(one.name + " and " + other.name + " give different outputs");
  }
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

void compare(const std::vector<std::int64_t>& token_counts) {
  const auto log = [](ggml_log_level level, const char* text, void* /*context*/) {
    if (level >= GGML_LOG_LEVEL_WARN) std::fputs(text, stderr);
  };
  ggml_log_set(log, nullptr);
  ggml_backend_load_all();
  const ggml_backend_ptr backend(ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, nullptr));
  if (!backend) throw std::runtime_error("ggml has no back end for this CPU");
  function_of<ggml_backend_set_n_threads_t>(backend.get(), "ggml_backend_set_n_threads")(backend.get(),
                                                                                         cpu_threads());
  std::vector<Layer> layers;
  layers.reserve(shapes.size());
  for (const auto& [outputs, inputs] : shapes) layers.emplace_back(outputs, inputs);
  const GarfishBlocks ours(layers);
  std::vector<GgmlBlocks> theirs;
  for (ggml_backend_buffer_type_t type : buffer_types(backend.get()))
    theirs.emplace_back(layers, backend.get(), type);

  std::printf("%s, %d threads; ggml %s\n",
              ggml_backend_dev_description(ggml_backend_get_device(backend.get())), cpu_threads(),
              ggml_version());
  std::printf("%5s  %-32s %9s %14s\n", "M", "", "ms", "Garfish / this");
  for (const std::int64_t tokens : token_counts) {
    std::vector<Contender> contenders{ours.contender(tokens)};
    for (GgmlBlocks& blocks : theirs) contenders.push_back(blocks.contender(tokens));
    for (int round = 0; round < rounds; ++round) std::ranges::for_each(contenders, take_turn);
    for (const Contender& contender : contenders) {
      check_agreement(contenders[0], contender);
      std::printf("%5lld  %-32s %9.2f %14.2f\n", static_cast<long long>(tokens), contender.name.c_str(),
                  median(contender.ms), median(contenders[0].ms) / median(contender.ms));
    }
  }
}

}  // namespace
}  // namespace garfish

int main(int argc, char** argv) {
  try {
    std::vector<std::int64_t> token_counts;
    for (int index = 1; index < argc; ++index) token_counts.push_back(std::stoll(argv[index]));
    if (token_counts.empty()) token_counts = {1, 16, 128};
    garfish::compare(token_counts);
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "cpu_vs_ggml: %s\n", error.what());
    return 1;
  }
}
