#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "parallel/meeting.hpp"

namespace garfish::detail {

/// Every rank's memory, by rank, where this rank's GPU can write to it. Each stays valid while it is held,
/// whatever becomes of its rank. Every rank calls this, with a whole allocation on its GPU; it throws a
/// `SharedError` if any cannot reach another's.
std::vector<std::shared_ptr<std::byte>> share_memory(const Meeting& meeting, int device,
                                                     const std::shared_ptr<std::byte>& own);

}  // namespace garfish::detail
