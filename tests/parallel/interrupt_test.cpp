// A rank that waits for another can be interrupted.

#include "parallel/ranks.hpp"
#include "support/environment.hpp"
#include "support/layers.hpp"
#include "support/scratch.hpp"

namespace garfish::testing {
namespace {

thread_local bool wants_to_stop = false;

/// Interrupts the waits of the thread that makes it.
class Impatience {
 public:
  Impatience() {
    set_interrupt_check([] { return wants_to_stop; });
    wants_to_stop = true;
  }
  Impatience(const Impatience&) = delete;
  Impatience& operator=(const Impatience&) = delete;
  ~Impatience() {
    wants_to_stop = false;
    set_interrupt_check(nullptr);
  }
};

class InterruptedSetUp : public ScratchTest {};

TEST_F(InterruptedSetUp, LeavesTheGroupOfNoUse) {
  const Impatience impatience;
  const std::vector<Group> threads = Group::of_threads(2);
  for (const Group& group : {threads.front(), Group::in_directory(path("group"), 0, 2)}) {
    const auto connect = [&] {
      return Communicator(group, Device::cpu(), 8, 64, {.setup_timeout_seconds = 20});
    };
    EXPECT_THAT(connect, refuses(ErrorCode::interrupted, "was interrupted"));
    EXPECT_THAT(connect, refuses(ErrorCode::communication, "make a new group"));
  }
}

class InterruptedSum : public DeviceTest {};
GARFISH_ON_EACH_DEVICE(InterruptedSum);

TEST_P(InterruptedSum, EndsWithNaN) {
  on_ranks(device(), 2, [](const Rank& rank) {
    const Communicator communicator = rank.connect(8, 64, {.timeout_seconds = 600});
    const Tensor y(DType::bf16, 8, 64, constant(1), rank.device());
    rank.together([&](Stream stream) {
      if (rank.index() == 1) return;
      const Impatience impatience;
      EXPECT_THAT(
          [&] {
            communicator.all_reduce(y.view(), y.view(), stream);
            communicator.wait(stream);
          },
          refuses(ErrorCode::interrupted, "was interrupted"));
      EXPECT_THAT([&] { communicator.check(); }, refuses(ErrorCode::communication, "has failed"));
    });
    EXPECT_EQ(is_all_nan(y.view()), rank.index() == 0);
  });
}

}  // namespace
}  // namespace garfish::testing
