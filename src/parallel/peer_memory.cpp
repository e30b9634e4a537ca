#include "parallel/peer_memory.hpp"

#include <array>
#include <cstdint>
#include <fstream>
#include <map>
#include <mutex>

#include "core/errors.hpp"
#include "cuda/runtime.hpp"

namespace garfish::detail {
namespace {

using Memory = std::shared_ptr<std::byte>;

/// How another rank finds some memory.
struct Address {
  std::array<char, 40> node;
  std::uint64_t token;
  int device;
  cudaError_t export_status;
  cudaIpcMemHandle_t handle;
};

/// Memory that ranks of this process offer, under random tokens. A rank that finds a peer's token here is a
/// thread beside it, and could not open its IPC handle.
class Offers {
 public:
  std::uint64_t add(const Memory& memory) {
    const std::scoped_lock lock(mutex_);
    std::erase_if(memories_, [](const auto& entry) { return entry.second.expired(); });
    return memories_.emplace(random_token(), memory).first->first;
  }

  Memory find(std::uint64_t token) {
    const std::scoped_lock lock(mutex_);
    const auto entry = memories_.find(token);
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
  address.token = offers().add(memory);
  address.device = device;
  address.export_status = cudaIpcGetMemHandle(&address.handle, memory.get());
  if (address.export_status != cudaSuccess) cudaGetLastError();  // Threads can do without.
  return address;
}

void enable_access(int peer_device) {
  const cudaError_t status = cudaDeviceEnablePeerAccess(peer_device, 0);
  if (status == cudaErrorPeerAccessAlreadyEnabled) {
    cudaGetLastError();
  } else {
    gpu::check(status, concat("reach cuda:", peer_device));
  }
}

Memory reach(const Address& own, int rank, const Address& address) {
  if (Memory memory = offers().find(address.token)) {
    if (address.device != own.device) enable_access(address.device);
    return memory;
  }
  if (address.node != own.node) fail(ErrorCode::unavailable, "rank ", rank, " is on another node");
  const std::string action = concat("map the memory of rank ", rank);
  gpu::check(address.export_status, action);
  void* mapped = nullptr;
  gpu::check(cudaIpcOpenMemHandle(&mapped, address.handle, cudaIpcMemLazyEnablePeerAccess), action);
  return {static_cast<std::byte*>(mapped), [device = own.device](std::byte* bytes) {
            gpu::release_on(device, [bytes] { cudaIpcCloseMemHandle(bytes); });
          }};
}

}  // namespace

std::vector<Memory> share_memory(const Meeting& meeting, int device, const Memory& own) {
  const gpu::DeviceScope scope(device);
  const std::vector<Address> addresses = meeting.gather(offer(device, own));
  std::vector<Memory> memories;
  meeting.together([&] {
    for (int rank = 0; rank < meeting.ranks(); ++rank)
      memories.push_back(reach(addresses[meeting.rank()], rank, addresses[rank]));
  });
  return memories;
}

}  // namespace garfish::detail
