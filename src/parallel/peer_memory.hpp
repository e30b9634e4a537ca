#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "parallel/loan.hpp"
#include "parallel/meeting.hpp"

namespace garfish::detail {

/// Every rank's memory, where this rank's GPU can write to it. Each stays valid as long as this object,
/// whatever becomes of its rank.
class PeerMemory {
 public:
  /// Every rank calls this, with a whole allocation on its GPU. It throws a `SharedError` if any cannot reach
  /// another's.
  PeerMemory(const Meeting& meeting, int device, const std::shared_ptr<std::byte>& own);

  [[nodiscard]] std::byte* of(int rank) const { return memories_[rank].get(); }

 private:
  // In this order, a rank gives back what it has borrowed before it waits for what it has lent.
  std::unique_ptr<Loan> loan_;
  std::vector<std::shared_ptr<std::byte>> memories_;
};

}  // namespace garfish::detail
