#include "cpu/backend.hpp"

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <cstring>

#include "core/errors.hpp"
#include "core/parallel.hpp"
#include "core/sizes.hpp"
#include "cpu/dispatcher.hpp"
#include "cpu/executor.hpp"
#include "cpu/experts_executor.hpp"
#include "cpu/processor.hpp"
#include "cpu/quantize.hpp"
#include "cpu/row_pass.hpp"

namespace garfish::detail::cpu {
namespace {

using Clock = std::chrono::steady_clock;

std::string describe_processor() {
  const int threads = cpu_threads();
  return concat(processor_name(), ", ", threads, threads == 1 ? " thread, " : " threads, ",
                instruction_set(/*portable=*/false).name);
}

class CpuMemory final : public Memory {
 public:
  [[nodiscard]] std::shared_ptr<std::byte> allocate(std::size_t size) const override {
    // Not `posix_memalign`: glibc does not reuse its freed blocks well, and memory grew with every layer.
    constexpr std::size_t alignment = 256;
    std::size_t padded = size + alignment;
    void* block = padded > size ? std::malloc(padded) : nullptr;
    if (block == nullptr) fail(ErrorCode::out_of_memory, "cannot allocate ", size, " bytes on the host");
    const std::shared_ptr<void> owner(block, std::free);
    return {owner, static_cast<std::byte*>(std::align(alignment, size, block, padded))};
  }

  void copy(void* to, const void* from, std::size_t size, Stream /*stream*/) const override {
    std::memcpy(to, from, size);
  }

  void fill(void* to, std::uint8_t byte, std::size_t size, Stream /*stream*/) const override {
    std::memset(to, byte, size);
  }

  void synchronize(Stream /*stream*/) const override {}
};

class CpuJobs final : public Jobs {
 public:
  void run(const Job& any_job, Stream /*stream*/) const override {
    start_cpu_threads();
    std::visit(
        [](const auto& job) {
          parallel_for(job.count(), 256, [&job](std::int64_t begin, std::int64_t end) {
            // A local copy cannot alias what the job writes, so its fields stay in registers.
            const auto local = job;
            for (std::int64_t index = begin; index < end; ++index) local(index);
          });
        },
        any_job);
  }

  void quantize(const Quantization& job, Stream /*stream*/) const override {
    start_cpu_threads();
    cpu::quantize(job);
  }

  void prepare_row_passes(DType /*dtype*/) const override { start_cpu_threads(); }

  void pass_over_rows(const RowPass& pass, bool /*dependent*/, Stream /*stream*/) const override {
    cpu::pass_over_rows(pass);
  }
};

class CpuTactics final : public Tactics {
 public:
  [[nodiscard]] Executors executors(const PackedLayout& layout, const LinearOptions& options) const override {
    start_cpu_threads();
    Executors result;
    for (const Kernel& kernel : instruction_set(options.portable).kernels(layout)) {
      result.push_back(make_executor(layout, kernel));
    }
    return result;
  }

  [[nodiscard]] Executors experts_executors(const ExpertsLayout& layout,
                                            const LinearOptions& options) const override {
    return make_experts_executors(layout, instruction_set(options.portable));
  }

  [[nodiscard]] std::string tuning_environment() const override {
    constexpr int kernel_revision = 1;  // Raise it when a change makes other tactics the fastest.
    return concat(describe_processor(), ", kernels ", kernel_revision);
  }
};

class CpuTimer final : public Timer {
 public:
  [[nodiscard]] double time_us(const TimedCall& call, std::int64_t period, Effort effort) const override {
    const std::chrono::milliseconds budget(effort == Effort::quick ? 2 : 200);
    constexpr std::size_t fewest_calls = 3;
    call(period - 1, nullptr);
    std::vector<double> times;
    for (const auto start = Clock::now(); times.size() < fewest_calls || Clock::now() - start < budget;) {
      const auto before = Clock::now();
      call(std::ssize(times), nullptr);
      times.push_back(std::chrono::duration<double, std::micro>(Clock::now() - before).count());
    }
    std::ranges::sort(times);
    return times[times.size() / 2];
  }

  [[nodiscard]] double time_together_us(const TimedCall& call, std::int64_t calls,
                                        const std::function<void()>& meet) const override {
    meet();
    const auto start = Clock::now();
    for (std::int64_t index = 0; index < calls; ++index) call(index, nullptr);
    const std::chrono::duration<double, std::micro> elapsed = Clock::now() - start;
    meet();
    return elapsed.count() / static_cast<double>(calls);
  }
};

class CpuBackend final : public Backend {
 public:
  [[nodiscard]] std::string description() const override { return describe_processor(); }
  [[nodiscard]] const Memory& memory() const override { return memory_; }
  [[nodiscard]] const Jobs& jobs() const override { return jobs_; }
  [[nodiscard]] const Dispatcher& dispatcher() const override { return cpu::dispatcher(); }
  [[nodiscard]] const Tactics& tactics() const override { return tactics_; }
  [[nodiscard]] const Timer& timer() const override { return timer_; }

 private:
  CpuMemory memory_;
  CpuJobs jobs_;
  CpuTactics tactics_;
  CpuTimer timer_;
};

}  // namespace

const Backend& backend() {
  static const CpuBackend instance;
  return instance;
}

}  // namespace garfish::detail::cpu
