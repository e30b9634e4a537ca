#include <algorithm>
#include <vector>

#include "core/elements.hpp"
#include "core/errors.hpp"
#include "cuda/runtime.hpp"
#include "parallel/transports.hpp"

namespace garfish::detail {
namespace {

/// Small whole numbers that differ between ranks and places. All their partial sums are exact in bf16, so the
/// error bound is 0 for any order of adding.
float term(int rank, std::int64_t index) {
  constexpr int most_ranks_with_terms = 16;
  return rank < most_ranks_with_terms ? static_cast<float>((index * (rank + 3) + rank) % 17 - 8) : 0;
}

void test_rows(Reducer& reducer, const Meeting& meeting, const Memory& memory, const Request& request,
               std::int64_t rows, DType dtype) {
  const std::int64_t columns = std::min<std::int64_t>(request.max_outputs, 1024);
  std::vector<std::uint16_t> values(rows * columns);
  const std::size_t size = values.size() * sizeof(values[0]);
  for (std::int64_t index = 0; index < rows * columns; ++index)
    store_float(values.data(), dtype, index, term(meeting.rank(), index));

  // Allocating and freeing may wait for the whole GPU, on which another rank could be waiting for this one.
  std::shared_ptr<std::byte> buffer;
  gpu::OwnedStream stream;
  meeting.together([&] {
    const gpu::DeviceScope scope(request.device.index());
    buffer = memory.allocate(size);
    stream = gpu::make_stream();
    memory.copy(buffer.get(), values.data(), size, stream.get());
    memory.synchronize(stream.get());
  });
  meeting.together([&] {
    const Matrix matrix(buffer.get(), dtype, {rows, columns}, request.device);
    reducer.all_reduce(matrix, matrix, stream.get());
    reducer.wait(stream.get());
    if (const auto fault = reducer.fault()) fail(ErrorCode::communication, "the self-test failed: ", *fault);
  });
  meeting.together([&] {
    memory.copy(values.data(), buffer.get(), size, stream.get());
    memory.synchronize(stream.get());
    buffer.reset();
    stream.reset();
    for (std::int64_t index = 0; index < rows * columns; ++index) {
      float sum = 0;
      for (int rank = 0; rank < meeting.ranks(); ++rank) sum += term(rank, index);
      if (load_float(values.data(), dtype, index) != sum)
        fail(ErrorCode::device, "the self-test gave a wrong sum");
    }
  });
}

}  // namespace

void self_test(Reducer& reducer, const Meeting& meeting, const Memory& memory, const Request& request) {
  constexpr std::int64_t rows_for_two_shots = 128;
  const std::int64_t rows =
      std::min(request.max_tokens,
               std::max(rows_for_two_shots,
                        std::min(request.max_tokens, request.options.one_shot_tokens.value_or(0)) + 1));
  test_rows(reducer, meeting, memory, request, 1, DType::bf16);
  for (const DType dtype : {DType::bf16, DType::f16})
    test_rows(reducer, meeting, memory, request, rows, dtype);
}

}  // namespace garfish::detail
