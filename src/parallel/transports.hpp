#pragma once

#include <cstdint>
#include <memory>

#include "backend/memory.hpp"
#include "garfish/communicator.hpp"
#include "layer/reducer.hpp"
#include "parallel/meeting.hpp"

namespace garfish::detail {

/// What a rank asks of its communicator.
struct Request {
  Device device;
  std::int64_t max_tokens;
  std::int64_t max_outputs;
  CommunicatorOptions options;
};

std::unique_ptr<Reducer> make_host_reducer(const Group& group, const Request& request);

// Every rank calls these. They throw a `SharedError` if any rank cannot use the transport.

std::unique_ptr<Reducer> make_peer_reducer(const Meeting& meeting, const Memory& memory,
                                           const Request& request, bool with_multicast);
std::unique_ptr<Reducer> make_nccl_reducer(const Meeting& meeting, const Memory& memory,
                                           const Request& request);

/// Sums matrices whose sums are known, of one row and of more.
void self_test(Reducer& reducer, const Meeting& meeting, const Memory& memory, const Request& request);

}  // namespace garfish::detail
