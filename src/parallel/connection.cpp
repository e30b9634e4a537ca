#include "parallel/connection.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <string_view>

#include "core/errors.hpp"
#include "core/sizes.hpp"
#include "devices/backends.hpp"
#include "parallel/signature.hpp"

namespace garfish::detail {
namespace {

constexpr std::int64_t max_summed_elements = std::int64_t{1} << 29;
/// Raise it when ranks of this version and the last would misunderstand each other.
constexpr std::int64_t protocol_revision = 2;

void check_timeout(std::string_view name, double seconds) {
  require(seconds > 0 && seconds <= 1e6, name, " must be more than 0, and at most 1000000");
}

void check_request(const Request& request) {
  require(request.max_tokens >= 1 && request.max_tokens <= max_summed_tokens, "max_tokens is ",
          request.max_tokens, " but must be from 1 to ", max_summed_tokens);
  require(request.max_outputs >= 1 && request.max_outputs <= max_layer_dimension, "max_outputs is ",
          request.max_outputs, " but must be from 1 to ", max_layer_dimension);
  require(request.max_tokens * request.max_outputs <= max_summed_elements,
          "max_tokens * max_outputs may be at most ", max_summed_elements);
  const CommunicatorOptions& options = request.options;
  check_timeout("timeout_seconds", options.timeout_seconds);
  require(options.multiprocessors >= 0, "multiprocessors is negative");
  require(options.one_shot_tokens.value_or(0) >= 0, "one_shot_tokens is negative");
}

void check_agreement(const Meeting& meeting, const Request& request) {
  constexpr std::array names{"the revision of Garfish's protocol",
                             "the number of ranks",
                             "the number of GPUs",
                             "max_tokens",
                             "max_outputs",
                             "one_shot_tokens"};
  using Terms = std::array<std::int64_t, names.size() + 1>;
  const std::vector<Terms> all = meeting.gather(
      Terms{protocol_revision, meeting.ranks(), request.device.is_cuda() ? 1 : 0, request.max_tokens,
            request.max_outputs, request.options.one_shot_tokens.value_or(-1), meeting.rank()});
  const auto shown = [](std::int64_t value) { return value == -1 ? "unset" : std::to_string(value); };
  for (int rank = 0; rank < meeting.ranks(); ++rank) {
    for (std::size_t term = 0; term < names.size(); ++term) {
      require(all[rank][term] == all[0][term], names[term], " is ", shown(all[0][term]), " on rank 0 but ",
              shown(all[rank][term]), " on rank ", rank);
    }
    require(all[rank].back() == rank, "the group's all_gather put rank ", all[rank].back(), " in place ",
            rank);
  }
}

#if GARFISH_WITH_CUDA
void choose_gpu_transport(Connection& connection, const Meeting& meeting, const Memory& memory) {
  const Request& request = connection.request;
  std::string reasons;
  const auto try_transport = [&](Transport transport, std::string_view name) {
    if (connection.reducer) return;
    try {
      auto reducer = transport == Transport::nccl
                         ? make_nccl_reducer(meeting, memory, request)
                         : make_peer_reducer(meeting, memory, request, transport == Transport::multicast);
      self_test(*reducer, meeting, memory, request);
      connection.reducer = std::move(reducer);
      connection.transport = transport;
      connection.description = concat(name, reasons);
    } catch (const SharedError& error) {
      // A slower transport is no remedy for a mistake in the request, or for a full GPU.
      if (error.code() == ErrorCode::invalid_argument || error.code() == ErrorCode::out_of_memory) throw;
      reasons += concat("; not ", name, ": ", error.what());
    }
  };
  const std::vector<void*> windows = meeting.gather(request.options.multicast.multicast);
  if (std::ranges::any_of(windows, [](const void* window) { return window != nullptr; }))
    try_transport(Transport::multicast, "multicast");
  try_transport(Transport::peer_memory, "peer memory");
  try_transport(Transport::nccl, "NCCL");
  if (!connection.reducer) fail(ErrorCode::unavailable, "the ranks have no transport in common", reasons);
}
#endif

}  // namespace

Connection connect(const Group& group, const Request& request) {
  check_timeout("setup_timeout_seconds", request.options.setup_timeout_seconds);
  const Meeting meeting(group, request.options.setup_timeout_seconds);
  check_agreement(meeting, request);
  Connection connection{group.rank, group.ranks, request};
  meeting.together([&] {
    check_request(request);
    connection.spare =
        Buffer(group.ranks > 1 ? 2 * request.max_tokens * request.max_outputs : 0, request.device);
  });

  if (group.ranks == 1) return connection;
  if (!request.device.is_cuda()) {
    connection.transport = Transport::all_gather;
    connection.description = "the group's all-gather";
    connection.reducer = make_host_reducer(group, request);
    return connection;
  }
#if GARFISH_WITH_CUDA
  choose_gpu_transport(connection, meeting, backend_of(request.device).memory());
#endif
  return connection;
}

}  // namespace garfish::detail
