#include <array>
#include <cstring>
#include <thread>

#include "garfish/communicator.hpp"
#include "garfish/garfish.h"
#include "parallel/meeting.hpp"
#include "parallel/placement.hpp"
#include "support/scratch.hpp"

namespace garfish::testing {
namespace {

using detail::Meeting;
using ::testing::ElementsAre;

void on_threads(int ranks, const std::function<void(const Group&)>& body) {
  detail::Placement(Device::cpu(), ranks).run([&](const Group& group, Device /*device*/) { body(group); });
}

void expect_rounds_to_keep_apart(const Group& group) {
  const Meeting meeting(group, 60);
  for (int round = 0; round < 20; ++round)
    EXPECT_THAT(meeting.gather(10 * round + group.rank),
                ElementsAre(10 * round, 10 * round + 1, 10 * round + 2));
}

TEST(ThreadGroup, GathersInTheOrderOfTheRanks) {
  on_threads(3, expect_rounds_to_keep_apart);
}

TEST(ThreadGroup, NamesARankThatIsSilentOrGone) {
  std::vector<Group> groups = Group::of_threads(2);
  EXPECT_THAT([&] { Communicator(groups[0], Device::cpu(), 1, 1, {.setup_timeout_seconds = 0.01}); },
              refuses(ErrorCode::communication, "rank 1 did not answer within 10 ms"));
  groups = Group::of_threads(2);
  groups.pop_back();
  EXPECT_THAT([&] { Communicator(groups[0], Device::cpu(), 1, 1); },
              refuses(ErrorCode::communication, "rank 1 has left"));
}

TEST(CallersGroup, IsChecked) {
  const auto expect_refusal = [](const Group& group, ErrorCode code, const std::string& cause) {
    EXPECT_THAT([&] { Communicator(group, Device::cpu(), 1, 1); }, refuses(code, cause));
  };
  const auto repeat = [](std::span<const std::byte> own, std::span<std::byte> all, double /*timeout*/) {
    std::ranges::copy(own, std::ranges::copy(own, all.begin()).out);
  };
  expect_refusal({0, 0}, ErrorCode::invalid_argument, "has 0 ranks");
  expect_refusal({2, 2}, ErrorCode::invalid_argument, "the rank is 2");
  expect_refusal({0, 2}, ErrorCode::invalid_argument, "needs an all_gather");
  expect_refusal({0, 2, repeat}, ErrorCode::invalid_argument, "put rank 0 in place 1");
  expect_refusal({0, 2, [](auto...) { throw std::runtime_error("no route"); }}, ErrorCode::communication,
                 "no route");
}

class DirectoryGroup : public ScratchTest {};

TEST_F(DirectoryGroup, ServesOneGroupAfterAnotherAndEndsEmpty) {
  on_threads(3, [this](const Group& thread) {
    for (int use = 0; use < 3; ++use)
      expect_rounds_to_keep_apart(Group::in_directory(path("new"), thread.rank, 3));
  });
  EXPECT_TRUE(is_empty(path("new")));
}

TEST_F(DirectoryGroup, IgnoresWhatAFailedGroupLeft) {
  for (const int rank : {0, 1}) {
    EXPECT_THAT([&] { Meeting(Group::in_directory(path(), rank, 3), 0.01).wait_for_all(); },
                refuses(ErrorCode::communication, "did not answer"));
  }
  write("rank-2", "../elsewhere");
  on_threads(3, [this](const Group& thread) {
    std::this_thread::sleep_for(std::chrono::milliseconds(30 * thread.rank));
    expect_rounds_to_keep_apart(Group::in_directory(path(), thread.rank, 3));
  });
}

TEST_F(DirectoryGroup, TakesNoLateMessageForALaterOneAndNeitherDoThreads) {
  const std::vector in_directory{Group::in_directory(path(), 0, 2), Group::in_directory(path(), 1, 2)};
  for (const std::vector<Group>& groups : {in_directory, Group::of_threads(2)}) {
    on_threads(2, [&](const Group& thread) { Meeting(groups[thread.rank], 60).wait_for_all(); });
    const Meeting early(groups[0], 0.01);
    EXPECT_THAT([&] { return early.gather(1); }, refuses(ErrorCode::communication, "did not answer"));
    EXPECT_THAT(Meeting(groups[1], 60).gather(2), ElementsAre(1, 2));
    EXPECT_THAT([&] { return early.gather(3); }, refuses(ErrorCode::communication, "make a new group"));
  }
}

TEST_F(DirectoryGroup, RefusesAFolderThatIsNotItsOwn) {
  write("file", "");
  EXPECT_THAT([&] { Group::in_directory(path("file"), 0, 2); },
              refuses(ErrorCode::invalid_argument, "not a folder"));
  EXPECT_THAT([&] { Group::in_directory(path("no/parent"), 0, 2); }, refuses(ErrorCode::io, "cannot create"));
  permissions(path(), std::filesystem::perms::all);
  EXPECT_THAT([&] { Group::in_directory(path(), 0, 2); },
              refuses(ErrorCode::invalid_argument, "other users"));
}

static_assert(static_cast<int>(ErrorCode::communication) == GARFISH_ERROR_COMMUNICATION &&
              static_cast<int>(Transport::none) == GARFISH_TRANSPORT_NONE &&
              static_cast<int>(Transport::all_gather) == GARFISH_TRANSPORT_ALL_GATHER &&
              static_cast<int>(Transport::peer_memory) == GARFISH_TRANSPORT_PEER_MEMORY &&
              static_cast<int>(Transport::multicast) == GARFISH_TRANSPORT_MULTICAST &&
              static_cast<int>(Transport::nccl) == GARFISH_TRANSPORT_NCCL);

template <class Handle>
using Owner = std::unique_ptr<Handle, void (*)(Handle*)>;

void succeeds(garfish_status status) {
  EXPECT_EQ(status, GARFISH_OK) << garfish_last_error();
}

/// Rank r multiplies 2 by a dense weight of 1, and its alpha is r + 1.
void expect_sums_from_c(garfish_group* group, int rank) {
  constexpr garfish_device host{};
  garfish_communicator* made = nullptr;
  succeeds(garfish_communicator_create(group, host, 1, 1, nullptr, &made));
  const Owner<garfish_communicator> communicator(made, garfish_communicator_destroy);
  garfish_group_destroy(group);
  garfish_transport transport = GARFISH_TRANSPORT_NONE;
  const char* description = "";
  succeeds(garfish_communicator_get_transport(made, &transport, &description));
  EXPECT_EQ(transport, GARFISH_TRANSPORT_ALL_GATHER);
  EXPECT_STREQ(description, "the group's all-gather");

  std::array<std::uint16_t, 3> values{0x3F80, 0x4000, 0};
  const auto matrix = [&](int index) {
    return garfish_matrix_of(&values[index], GARFISH_DTYPE_BF16, 1, 1, host);
  };
  garfish_weights_parts parts{};
  parts.scheme.weight_type = GARFISH_WEIGHT_BF16;
  parts.codes = matrix(0);
  garfish_weights* weights = nullptr;
  garfish_linear* layer = nullptr;
  succeeds(garfish_weights_create(&parts, &weights));
  succeeds(garfish_linear_create(weights, GARFISH_DTYPE_BF16, host, nullptr, &layer));
  const Owner<garfish_linear> layer_owner(layer, garfish_linear_destroy);
  garfish_weights_destroy(weights);
  std::size_t size = 0;
  succeeds(garfish_linear_workspace_size(layer, 1, &size));
  std::vector<std::byte> workspace(size);
  const garfish_matrix x = matrix(1);
  garfish_matrix y = matrix(2);
  garfish_forward_options options{};
  options.alpha = static_cast<float>(rank + 1);
  EXPECT_EQ(garfish_communicator_forward(made, layer, &x, &y, workspace.data(), size, nullptr, &options),
            GARFISH_ERROR_INVALID_ARGUMENT);
  options.has_alpha = true;

  succeeds(garfish_communicator_forward(made, layer, &x, &y, workspace.data(), size, nullptr, &options));
  EXPECT_EQ(values[2], 0x40C0);  // 6
  succeeds(garfish_communicator_all_reduce(made, &y, &y, nullptr));
  EXPECT_EQ(values[2], 0x4140);  // 12
  succeeds(garfish_communicator_check(made));
  y.dtype = rank == 0 ? GARFISH_DTYPE_F16 : GARFISH_DTYPE_BF16;
  EXPECT_EQ(garfish_communicator_all_reduce(made, &y, &y, nullptr), GARFISH_ERROR_COMMUNICATION);
  EXPECT_EQ(garfish_communicator_check(made), GARFISH_ERROR_COMMUNICATION);
}

bool gather_from_c(const void* own, std::size_t size, void* all, double timeout_seconds, void* context) {
  static_cast<const Group*>(context)->all_gather({static_cast<const std::byte*>(own), size},
                                                 {static_cast<std::byte*>(all), 2 * size}, timeout_seconds);
  return true;
}

TEST_F(DirectoryGroup, ServesCAsACallbackDoes) {
  on_threads(2, [this](Group thread) {
    garfish_group* group = nullptr;
    succeeds(garfish_group_create_in_directory(path().c_str(), thread.rank, 2, &group));
    expect_sums_from_c(group, thread.rank);
    succeeds(garfish_group_create(thread.rank, 2, gather_from_c, &thread, &group));
    expect_sums_from_c(group, thread.rank);
  });
}

}  // namespace
}  // namespace garfish::testing
