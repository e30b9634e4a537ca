// The C interface to groups and communicators.

#include "garfish/communicator.hpp"
#include "c/calls.hpp"
#include "c/values.hpp"
#include "garfish/garfish.h"

struct garfish_group {
  garfish::Group value;
};

namespace {

using garfish::detail::bytes;
using garfish::detail::create;
using garfish::detail::from_c;
using garfish::detail::guarded;

garfish::CommunicatorOptions options_from_c(const garfish_communicator_options* options) {
  if (options == nullptr) return {};
  garfish::CommunicatorOptions result{
      .multiprocessors = options->multiprocessors,
      .peer_memory = !options->no_peer_memory,
      .multicast = {options->multicast.local, options->multicast.multicast, options->multicast.size}};
  if (options->timeout_seconds != 0) result.timeout_seconds = options->timeout_seconds;
  if (options->setup_timeout_seconds != 0) result.setup_timeout_seconds = options->setup_timeout_seconds;
  if (options->has_one_shot_tokens) result.one_shot_tokens = options->one_shot_tokens;
  return result;
}

}  // namespace

garfish_status garfish_group_create(int32_t rank, int32_t ranks, garfish_all_gather all_gather, void* context,
                                    garfish_group** group) {
  return create(group, [&] {
    if (all_gather == nullptr) return garfish::Group{rank, ranks};
    const auto gather = [=](std::span<const std::byte> own, std::span<std::byte> all,
                            double timeout_seconds) {
      if (!all_gather(own.data(), own.size(), all.data(), timeout_seconds, context))
        garfish::detail::fail(garfish::ErrorCode::communication, "the group's all_gather failed");
    };
    return garfish::Group::joined_by(gather, rank, ranks);
  });
}

garfish_status garfish_group_create_in_directory(const char* folder, int32_t rank, int32_t ranks,
                                                 garfish_group** group) {
  return create(group, [&] { return garfish::Group::in_directory(&GARFISH_ARGUMENT(folder), rank, ranks); });
}

void garfish_group_destroy(garfish_group* group) {
  delete group;
}

garfish_status garfish_communicator_create(const garfish_group* group, garfish_device device,
                                           int64_t max_tokens, int64_t max_outputs,
                                           const garfish_communicator_options* options,
                                           garfish_communicator** communicator) {
  return create(communicator, [&] {
    return garfish::Communicator(GARFISH_ARGUMENT(group).value, from_c(device), max_tokens, max_outputs,
                                 options_from_c(options));
  });
}

void garfish_communicator_destroy(garfish_communicator* communicator) {
  delete communicator;
}

garfish_status garfish_communicator_forward(const garfish_communicator* communicator,
                                            const garfish_linear* layer, const garfish_matrix* x,
                                            const garfish_matrix* y, void* workspace, size_t workspace_size,
                                            garfish_stream stream, const garfish_forward_options* options) {
  return guarded([&] {
    GARFISH_ARGUMENT(communicator)
        .value.forward(GARFISH_ARGUMENT(layer).value, from_c(GARFISH_ARGUMENT(x)),
                       from_c(GARFISH_ARGUMENT(y)), bytes(workspace, workspace_size), stream,
                       from_c(options));
  });
}

garfish_status garfish_communicator_forward_experts(const garfish_communicator* communicator,
                                                    const garfish_experts* layer, const garfish_matrix* x,
                                                    const garfish_routing* routing, const garfish_matrix* y,
                                                    void* workspace, size_t workspace_size,
                                                    garfish_stream stream,
                                                    const garfish_experts_forward_options* options) {
  return guarded([&] {
    GARFISH_ARGUMENT(communicator)
        .value.forward(GARFISH_ARGUMENT(layer).value, from_c(GARFISH_ARGUMENT(x)),
                       from_c(GARFISH_ARGUMENT(routing)), from_c(GARFISH_ARGUMENT(y)),
                       bytes(workspace, workspace_size), stream, from_c(options));
  });
}

garfish_status garfish_communicator_all_reduce(const garfish_communicator* communicator,
                                               const garfish_matrix* x, const garfish_matrix* y,
                                               garfish_stream stream) {
  return guarded([&] {
    GARFISH_ARGUMENT(communicator)
        .value.all_reduce(from_c(GARFISH_ARGUMENT(x)), from_c(GARFISH_ARGUMENT(y)), stream);
  });
}

garfish_status garfish_communicator_check(const garfish_communicator* communicator) {
  return guarded([&] { GARFISH_ARGUMENT(communicator).value.check(); });
}

garfish_status garfish_communicator_get_transport(const garfish_communicator* communicator,
                                                  garfish_transport* transport, const char** description) {
  return guarded([&] {
    const garfish::Communicator& value = GARFISH_ARGUMENT(communicator).value;
    GARFISH_ARGUMENT(transport) = static_cast<garfish_transport>(value.transport());
    if (description != nullptr) *description = value.description().c_str();
  });
}
