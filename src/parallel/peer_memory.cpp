#include "parallel/peer_memory.hpp"

#include <array>
#include <cstdint>
#include <fstream>
#include <map>
#include <mutex>

#include "core/errors.hpp"
#include "cuda/runtime.hpp"
#include "files/file.hpp"

namespace garfish::detail {
namespace {

using Memory = std::shared_ptr<std::byte>;

/// Where a rank and its memory are.
struct Address {
  std::array<char, 40> node;
  std::array<char, 16> bus;  ///< The PCI bus id of its GPU, whose index may differ in other processes.
  std::uint64_t id;
};

/// Memory that ranks of this process offer, under random ids. A rank that finds a peer's id here is in the
/// same process as that peer, and so could not open its IPC handle.
class Offers {
 public:
  std::uint64_t add(const Memory& memory) {
    const std::scoped_lock lock(mutex_);
    std::erase_if(memories_, [](const auto& entry) { return entry.second.expired(); });
    return memories_.emplace(random_id(), memory).first->first;
  }

  Memory find(std::uint64_t id) {
    const std::scoped_lock lock(mutex_);
    const auto entry = memories_.find(id);
    return entry != memories_.end() ? entry->second.lock() : nullptr;
  }

 private:
  std::mutex mutex_;
  std::map<std::uint64_t, std::weak_ptr<std::byte>> memories_;
};

Offers& offers() {
  static Offers instance;
  return instance;
}

Address offer(int device, const Memory& memory) {
  Address address{};
  // Containers of one node have host names of their own, but share this.
  std::ifstream("/proc/sys/kernel/random/boot_id").read(address.node.data(), std::ssize(address.node));
  gpu::check(cudaDeviceGetPCIBusId(address.bus.data(), static_cast<int>(address.bus.size()), device),
             "query the GPU");
  address.id = offers().add(memory);
  return address;
}

/// Ranks poll words that other GPUs are writing. CUDA promises that such a word arrives whole only over a
/// link with native atomics, which NVLink has and PCIe usually lacks.
void connect_gpus(int device, int rank, const Address& peer, bool is_thread) {
  int peer_device = 0;
  if (cudaDeviceGetByPCIBusId(&peer_device, peer.bus.data()) != cudaSuccess) {
    cudaGetLastError();
    fail(ErrorCode::unavailable, "the GPU of rank ", rank, " is hidden; list it in CUDA_VISIBLE_DEVICES");
  }
  int has_atomics = 0;
  gpu::check(
      cudaDeviceGetP2PAttribute(&has_atomics, cudaDevP2PAttrNativeAtomicSupported, device, peer_device),
      concat("query the link to rank ", rank));
  if (has_atomics == 0) fail(ErrorCode::unavailable, "the link to rank ", rank, " has no native atomics");
  if (!is_thread) return;  // Mapping the memory of another process enables the access.
  const cudaError_t status = cudaDeviceEnablePeerAccess(peer_device, 0);
  if (status == cudaErrorPeerAccessAlreadyEnabled) {
    cudaGetLastError();
  } else {
    gpu::check(status, concat("reach cuda:", peer_device));
  }
}

}  // namespace

PeerMemory::PeerMemory(const Meeting& meeting, int device, const Memory& own) {
  const gpu::DeviceScope scope(device);
  Address here{};
  meeting.together([&] { here = offer(device, own); });
  const std::vector<Address> addresses = meeting.gather(here);
  std::vector<int> in_other_processes;
  meeting.together([&] {
    for (int rank = 0; rank < meeting.ranks(); ++rank) {
      const Address& there = addresses[rank];
      const bool is_thread = memories_.emplace_back(offers().find(there.id)) != nullptr;
      if (!is_thread) in_other_processes.push_back(rank);
      if (there.node != here.node) fail(ErrorCode::unavailable, "rank ", rank, " is on another node");
      if (there.bus != here.bus) connect_gpus(device, rank, there, is_thread);
    }
  });
  if (in_other_processes.empty()) return;  // Every rank then finds the same, so all return here.

  meeting.together([&] { loan_ = std::make_unique<Loan>(device, own, in_other_processes); });
  const std::vector<LoanTerms> terms = meeting.gather(loan_->terms());
  try {
    meeting.together([&] {
      for (const int rank : in_other_processes) {
        memories_[rank] = concerning(concat("the memory of rank ", rank),
                                     [&] { return borrow(device, meeting.rank(), terms[rank]); });
      }
    });
  } catch (const SharedError&) {
    // A rank that never mapped the memory sends no receipt, so the ranks agree here that all is given back.
    memories_.clear();
    meeting.wait_for_all();
    loan_->forgive();
    throw;
  }
}

}  // namespace garfish::detail
