// For 4 ranks.

#include <gmock/gmock.h>

#include <cstdint>
#include <garfish/communicator.hpp>
#include <garfish/mpi.hpp>

namespace garfish {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

int world_rank() {
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  return rank;
}

/// As subnormals in f16, small bit patterns add like integers.
std::uint16_t sum(const Communicator& communicator, int term) {
  auto bits = static_cast<std::uint16_t>(term);
  const Matrix matrix(&bits, DType::f16, {1, 1});
  communicator.all_reduce(matrix, matrix);
  return bits;
}

TEST(Mpi, SubsetsSumApart) {
  const int parity = world_rank() % 2;
  const Communicator communicator(mpi_group(MPI_COMM_WORLD, {parity + 2, parity}), Device::cpu(), 1, 1);
  EXPECT_EQ(communicator.rank(), world_rank() / 2);
  EXPECT_EQ(sum(communicator, 1 << world_rank()), 0b101 << parity);
}

TEST(Mpi, RefusesBadMembers) {
  const auto expect_refusal = [](const std::vector<int>& members, const char* cause) {
    EXPECT_THAT([&] { mpi_group(MPI_COMM_WORLD, members); }, ThrowsMessage<Error>(HasSubstr(cause)));
  };
  expect_refusal({world_rank(), 4}, "rank 4 does not exist");
  expect_refusal({world_rank(), -1}, "rank -1 does not exist");
  expect_refusal({world_rank(), world_rank()}, "is named twice");
  expect_refusal({(world_rank() + 1) % 4}, "is not a member");
}

TEST(Mpi, AnAbsentRankIsATimeOut) {
  const Communicator communicator(mpi_group(), Device::cpu(), 1, 1, {.timeout_seconds = 0.2});
  if (world_rank() != 3) {
    EXPECT_THAT([&] { sum(communicator, 1); }, ThrowsMessage<Error>(HasSubstr("did not answer")));
    EXPECT_THAT([&] { communicator.check(); }, ThrowsMessage<Error>(HasSubstr("has failed")));
  }
  MPI_Barrier(MPI_COMM_WORLD);
}

}  // namespace
}  // namespace garfish

int main(int count, char** arguments) {
  MPI_Init(&count, &arguments);
  ::testing::InitGoogleMock(&count, arguments);
  const int status = RUN_ALL_TESTS();
  MPI_Finalize();
  return status;
}
