#include "cuda/backend.hpp"

#include <map>
#include <mutex>
#include <utility>

#include "core/errors.hpp"
#include "cuda/cublas/library.hpp"
#include "cuda/dispatch/dispatcher.hpp"
#include "cuda/jobs.hpp"
#include "cuda/packing/packing.hpp"
#include "cuda/quantize/quantize.hpp"
#include "cuda/rows/row_passes.hpp"
#include "cuda/runtime.hpp"
#include "cuda/tactics/executors.hpp"
#include "cuda/tactics/routed_executor.hpp"
#include "cuda/timing.hpp"

namespace garfish::detail::gpu {
namespace {

/// cuBLAS does about 800 TFLOP/s in bf16 on an H100 SXM.
constexpr double hopper_operations_per_us_per_multiprocessor = 800e6 / 132;

class GpuMemory final : public Memory {
 public:
  explicit GpuMemory(const GpuProperties& gpu) : gpu_(gpu) {}

  [[nodiscard]] std::shared_ptr<std::byte> allocate(std::size_t size) const override {
    const DeviceScope scope(gpu_.index);
    void* memory = nullptr;
    check(cudaMalloc(&memory, size), concat("allocate ", size, " bytes on cuda:", gpu_.index));
    return {static_cast<std::byte*>(memory),
            [index = gpu_.index](std::byte* bytes) { release_on(index, [bytes] { cudaFree(bytes); }); }};
  }

  void copy(void* to, const void* from, std::size_t size, Stream stream) const override {
    const DeviceScope scope(gpu_.index);
    check(cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream), "copy memory");
  }

  void fill(void* to, std::uint8_t byte, std::size_t size, Stream stream) const override {
    const DeviceScope scope(gpu_.index);
    check(cudaMemsetAsync(to, byte, size, stream), "fill memory");
  }

  void synchronize(Stream stream) const override {
    const DeviceScope scope(gpu_.index);
    check(cudaStreamSynchronize(stream), "finish the work on the GPU");
  }

 private:
  const GpuProperties& gpu_;
};

class GpuJobs final : public Jobs {
 public:
  explicit GpuJobs(const GpuProperties& gpu) : gpu_(gpu) {}

  void run(const Job& job, Stream stream) const override {
    const DeviceScope scope(gpu_.index);
    launch_job(job, stream);
  }

  void quantize(const Quantization& job, Stream stream) const override {
    const DeviceScope scope(gpu_.index);
    launch_quantization(job, stream);
  }

  void prepare_row_passes(DType dtype) const override {
    const DeviceScope scope(gpu_.index);
    load_row_kernels(gpu_, dtype);
  }

  void pass_over_rows(const RowPass& pass, bool dependent, Stream stream) const override {
    const DeviceScope scope(gpu_.index);
    launch_row_pass(gpu_, pass, dependent, stream);
  }

  [[nodiscard]] bool pack_in_one_pass(const PackingTask& task, bool chained, Stream stream) const override {
    const DeviceScope scope(gpu_.index);
    return launch_packing(gpu_, task, chained, stream);
  }

 private:
  const GpuProperties& gpu_;
};

class GpuTactics final : public Tactics {
 public:
  explicit GpuTactics(const GpuProperties& gpu) : gpu_(gpu) {}

  [[nodiscard]] Executors executors(const PackedLayout& layout, const LinearOptions& options) const override {
    const DeviceScope scope(gpu_.index);
    return list_executors(gpu_, layout, options);
  }

  [[nodiscard]] Executors experts_executors(const ExpertsLayout& layout,
                                            const LinearOptions& options) const override {
    const DeviceScope scope(gpu_.index);
    return list_executors(gpu_, layout, options);
  }

  void search(const PackedLayout& layout, const LinearOptions& options, std::int64_t tokens,
              Contest& contest) const override {
    const DeviceScope scope(gpu_.index);
    search_executors(gpu_, layout, options, tokens, contest);
  }

  [[nodiscard]] std::unique_ptr<const Executor> restore(const PackedLayout& layout,
                                                        const LinearOptions& options, std::int64_t tokens,
                                                        const std::string& name) const override {
    const DeviceScope scope(gpu_.index);
    return restore_executor(gpu_, layout, options, tokens, name);
  }

  [[nodiscard]] std::string tuning_environment() const override {
    constexpr int kernel_revision = 6;  // Raise it when the times in old caches no longer hold.
    return concat(gpu_.name, ", sm_", gpu_.capability, ", ", gpu_.multiprocessors,
                  " multiprocessors, kernels ", kernel_revision, ", ",
                  has_cublas() ? concat("cuBLASLt ", cublas().version()) : "no cuBLASLt");
  }

 private:
  const GpuProperties& gpu_;
};

class GpuTimer final : public Timer {
 public:
  explicit GpuTimer(const GpuProperties& gpu) : gpu_(gpu) {}

  [[nodiscard]] double time_us(const TimedCall& call, std::int64_t period, Effort effort) const override {
    const DeviceScope scope(gpu_.index);
    return time_in_graph(call, period, effort);
  }

  [[nodiscard]] double time_together_us(const TimedCall& call, std::int64_t calls,
                                        const std::function<void()>& meet) const override {
    const DeviceScope scope(gpu_.index);
    return time_together_in_graph(call, calls, meet);
  }

  [[nodiscard]] std::optional<DeviceRates> rates() const override {
    if (!gpu_.is_hopper()) return std::nullopt;
    return DeviceRates{
        .bytes_per_us = gpu_.bytes_per_us,
        .operations_per_us = gpu_.multiprocessors * hopper_operations_per_us_per_multiprocessor};
  }

 private:
  const GpuProperties& gpu_;
};

class GpuBackend final : public Backend {
 public:
  explicit GpuBackend(GpuProperties gpu) : gpu_(std::move(gpu)) {}

  [[nodiscard]] std::string description() const override { return gpu_.name; }
  [[nodiscard]] const Memory& memory() const override { return memory_; }
  [[nodiscard]] const Jobs& jobs() const override { return jobs_; }
  [[nodiscard]] const Dispatcher& dispatcher() const override { return dispatcher_; }
  [[nodiscard]] const Tactics& tactics() const override { return tactics_; }
  [[nodiscard]] const Timer& timer() const override { return timer_; }

 private:
  GpuProperties gpu_;
  GpuMemory memory_{gpu_};
  GpuJobs jobs_{gpu_};
  GpuDispatcher dispatcher_{gpu_};
  GpuTactics tactics_{gpu_};
  GpuTimer timer_{gpu_};
};

}  // namespace

const Backend& backend(int index) {
  static std::mutex mutex;
  // Never destroyed: at exit the driver may be gone before a destructor that needs it.
  static auto& gpus = *new std::map<int, GpuProperties>;
  static auto& backends = *new std::map<std::pair<int, int>, GpuBackend>;
  const std::scoped_lock lock(mutex);
  try {
    if (!gpus.contains(index)) gpus.emplace(index, GpuProperties::of(index));
    const GpuProperties& gpu = gpus.at(index);
    const std::pair key(index, context_multiprocessors(index).value_or(gpu.multiprocessors));
    if (!backends.contains(key)) backends.emplace(key, gpu.share(key.second));
    return backends.at(key);
  } catch (const Error& error) {
    fail(error.code(), "cannot use cuda:", index, ": ", error.what());
  }
}

}  // namespace garfish::detail::gpu
