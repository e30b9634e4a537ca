#include "parallel/loan.hpp"

#include <algorithm>
#include <array>
#include <chrono>
#include <map>
#include <mutex>
#include <thread>
#include <utility>

#include "cuda/all_reduce/exchange.hpp"
#include "cuda/runtime.hpp"

namespace garfish::detail {
namespace {

/// The receipts for one loan, indexed by the borrower's rank.
using Receipts = std::array<std::uint64_t, gpu::max_peer_ranks>;

Receipts& receipts_in(void* page, std::uint64_t loan) {
  return static_cast<Receipts*>(page)[loan % (ipc_page_bytes / sizeof(Receipts))];
}

/// The loans of one GPU of this process, which must be current.
class Ledger {
 public:
  static Ledger& of(int device) {
    static std::mutex mutex;
    static auto& ledgers = *new std::map<int, Ledger>;  // Never destroyed, since borrowers may outlast us.
    const std::scoped_lock lock(mutex);
    return ledgers.try_emplace(device).first->second;
  }

  Ledger() {
    gpu::check(cudaMalloc(&page_, ipc_page_bytes), "allocate a page for receipts");
    gpu::check(cudaMemset(page_, 0, ipc_page_bytes), "fill memory");
    gpu::check(cudaStreamSynchronize(nullptr), "fill memory");
  }

  LoanTerms open(std::byte* memory) {
    const std::scoped_lock lock(mutex_);
    free_returned();
    LoanTerms terms{};
    terms.number = ++loans_;
    gpu::check(cudaIpcGetMemHandle(&terms.memory, memory), "share memory with other processes");
    gpu::check(cudaIpcGetMemHandle(&terms.receipts, page_), "share memory with other processes");
    return terms;
  }

  void close(std::uint64_t number, std::shared_ptr<std::byte> memory, std::vector<int> borrowers) {
    // Ranks usually end together. One that does not may be waiting for this one, so the wait is short.
    constexpr int most_pauses = 200;
    std::unique_lock lock(mutex_);
    ended_.emplace(number, Ended{std::move(memory), std::move(borrowers)});
    for (int pauses = 0; free_returned(), ended_.contains(number) && pauses < most_pauses; ++pauses) {
      lock.unlock();
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
      lock.lock();
    }
  }

 private:
  struct Ended {
    std::shared_ptr<std::byte> memory;
    std::vector<int> borrowers;
  };

  void free_returned() {
    std::erase_if(ended_, [this](const auto& entry) {
      Receipts receipts{};
      gpu::check(cudaMemcpy(&receipts, &receipts_in(page_, entry.first), sizeof receipts, cudaMemcpyDefault),
                 "read receipts");
      return std::ranges::all_of(entry.second.borrowers,
                                 [&](int rank) { return receipts[rank] == entry.first; });
    });
  }

  void* page_ = nullptr;
  std::mutex mutex_;
  std::uint64_t loans_ = 0;
  std::map<std::uint64_t, Ended> ended_;
};

using Mapping = gpu::Owned<void*, cudaIpcCloseMemHandle>;

Mapping map(const cudaIpcMemHandle_t& handle) {
  void* address = nullptr;
  gpu::check(cudaIpcOpenMemHandle(&address, handle, cudaIpcMemLazyEnablePeerAccess), "map it");
  return Mapping(address);
}

}  // namespace

Loan::Loan(int device, std::shared_ptr<std::byte> memory, std::vector<int> borrowers)
    : device_(device),
      memory_(std::move(memory)),
      borrowers_(std::move(borrowers)),
      terms_(Ledger::of(device).open(memory_.get())) {}

Loan::~Loan() {
  gpu::release_on(device_, [this] {
    Ledger::of(device_).close(terms_.number, std::move(memory_), std::move(borrowers_));
  });
}

std::shared_ptr<std::byte> borrow(int device, int own_rank, const LoanTerms& terms) {
  Mapping receipts = map(terms.receipts);
  Mapping memory = map(terms.memory);
  const auto unmap = [device, own_rank, number = terms.number, page = receipts.release()](void* address) {
    gpu::release_on(device, [&] {
      cudaIpcCloseMemHandle(address);
      // This may fail if the lender has died, and then nobody is waiting for it.
      cudaMemcpy(&receipts_in(page, number)[own_rank], &number, sizeof number, cudaMemcpyDefault);
      cudaStreamSynchronize(nullptr);
      cudaIpcCloseMemHandle(page);
      cudaGetLastError();
    });
  };
  return {static_cast<std::byte*>(memory.release()), unmap};
}

}  // namespace garfish::detail
