#include <algorithm>
#include <array>
#include <chrono>
#include <thread>

#include "garfish/shard.hpp"
#include "parallel/ranks.hpp"
#include "support/allocations.hpp"
#include "support/environment.hpp"
#include "support/layers.hpp"
#include "support/scratch.hpp"

namespace garfish::testing {
namespace {

class Ranks : public DeviceTest {
 protected:
  static std::vector<int> counts() { return device().is_cuda() ? std::vector{2, 4, 8} : std::vector{2, 4}; }
};
GARFISH_ON_EACH_DEVICE(Ranks);

Weights own_shard(const Weights& whole, const Rank& rank) {
  return shard(whole, Axis::inputs, rank.index(), rank.group().ranks);
}

/// y lies between columns that must stay as they are.
void expect_sum(const Rank& rank, const Communicator& communicator, const ShardCall& call,
                std::int64_t margin = 0) {
  const LayerSpec& spec = call.layer.spec();
  const std::int64_t tokens = call.trial.x().rows;
  const Tensor room(spec.activation_dtype, tokens, spec.outputs + 2 * margin, rank.device());
  const Matrix y = room.columns(margin, spec.outputs);
  rank.together([&](Stream stream) { call.enqueue(communicator, y, stream); });
  communicator.check();
  EXPECT_TRUE(are_identical(values_of(y), call.expected))
      << spec.description() << ", " << tokens << " rows, " << call.layer.tactic(tokens).name() << ", rank "
      << rank.index() << " of " << communicator.ranks();
  EXPECT_TRUE(is_all_nan(room.columns(0, margin)) && is_all_nan(room.columns(margin + spec.outputs, margin)));
}

void expect_sums_of(Device device, int ranks, const std::vector<LayerSpec>& specs,
                    const std::vector<std::int64_t>& token_counts) {
  std::vector<Weights> wholes(specs.size());
  std::ranges::transform(specs, wholes.begin(), [](const LayerSpec& spec) { return random_weights(spec); });
  on_ranks(device, ranks, [&](const Rank& rank) {
    const Communicator communicator = rank.connect(token_counts.back(), specs.front().outputs);
    for (std::size_t index = 0; index < specs.size(); ++index) {
      const Weights part = own_shard(wholes[index], rank);
      const Linear layer(part, specs[index].activation_dtype, rank.device());
      const bool can_come_rounded =
          part.scheme.input_rounding != InputRounding::none && part.input_order.data == nullptr;
      for (const std::int64_t tokens : token_counts)
        expect_sum(rank, communicator, {rank, part, layer, tokens, can_come_rounded && tokens > 1});
    }
  });
}

TEST_P(Ranks, EachTypeOfOperandSumsToTheVeryBits) {
  for (const int ranks : counts()) expect_sums_of(device(), ranks, operand_types(144, 1024), {1, 70});
}

/// Checks the sum with a residual in y, or apart, and with or without the next norm.
void expect_block_end(const Rank& rank, const Communicator& communicator, ShardCall& call, bool in_y,
                      bool has_norm) {
  const Matrix& shape = call.trial.y();
  const Tensor residual = Tensor::random(shape.dtype, shape.rows, shape.columns, rank.device(), 7);
  const Tensor weight = Tensor::random(shape.dtype, 1, shape.columns, rank.device(), 8);
  const Tensor normed(shape.dtype, shape.rows, shape.columns, rank.device());
  const Tensor y = in_y ? residual : Tensor(shape.dtype, shape.rows, shape.columns, rank.device());
  const Tensor sums(shape.dtype, shape.rows, shape.columns,
                    [&](auto row, auto column) { return call.expected[row * shape.columns + column]; });
  const std::vector<float> expected = sums_of(sums.view(), residual.view());
  call.options.residual = residual.view();
  call.options.next_norm = has_norm ? RmsNorm{weight.view()} : RmsNorm();
  call.options.normed = has_norm ? normed.view() : Matrix();
  rank.together([&](Stream stream) { call.enqueue(communicator, y.view(), stream); });
  EXPECT_TRUE(are_identical(values_of(y.view()), expected))
      << call.layer.spec().description() << ", " << shape.rows;
  EXPECT_TRUE(!has_norm || is_norm_of(normed.view(), y.view(), call.options.next_norm));
}

TEST_P(Ranks, AResidualIsAddedOnceBeforeTheNextNorm) {
  for (const LayerSpec& spec :
       {LayerSpec{{}, 1040, 256}, LayerSpec{Scheme::parse("f16"), 75, 256, DType::f16}}) {
    const Weights whole = random_weights(spec);
    for (const int ranks : {1, 2}) {
      on_ranks(device(), ranks, [&](const Rank& rank) {
        const Communicator communicator = rank.connect(70, spec.outputs);
        const Weights part = own_shard(whole, rank);
        // A portable dense layer cannot push its part, and so writes it first.
        const Linear layer(part, spec.activation_dtype, rank.device(), {.portable = spec.scheme.is_dense()});
        for (const std::int64_t tokens : {1, 70}) {
          ShardCall call(rank, part, layer, tokens);
          for (const auto& [in_y, has_norm] : {std::pair{true, true}, {true, false}, {false, true}})
            expect_block_end(rank, communicator, call, in_y, has_norm);
        }
      });
    }
  }
}

TEST(Communicator, RefusesWhatAPartOfASumCannotApply) {
  const Communicator communicator(Group::of_threads(1).front(), Device::cpu(), 4, 16);
  const Linear plain(random_weights({{}, 16, 16}), DType::bf16, Device::cpu());
  const Linear gated(random_weights({.scheme = {}, .outputs = 32, .inputs = 16, .gate = Gate{}}), DType::bf16,
                     Device::cpu());
  const Tensor x(DType::bf16, 1, 16, constant(1));
  const Tensor y(DType::bf16, 1, 16);
  const auto refuses = [&](const Linear& layer, const ForwardOptions& options, const char* words) {
    EXPECT_THAT([&] { communicator.forward(layer, x.view(), y.view(), {}, nullptr, options); },
                ::testing::ThrowsMessage<Error>(::testing::HasSubstr(words)));
  };
  refuses(gated, {}, "cannot have a gate or an activation");
  refuses(plain, {.activation = Activation::relu}, "cannot have a gate or an activation");
  refuses(plain, {.norm = {x.view()}}, "cannot have a norm");
}

TEST_P(Ranks, LongEverySchemeSumsToTheVeryBits) {
  expect_sums_of(device(), 4, all_schemes(272, 1536, {32, 128}), {1, 24, 130});
  expect_sums_of(device(), 2, float_schemes(272, 1536), {1, 24, 130});
  for (const int ranks : counts())
    expect_sums_of(device(), ranks, operand_types(272, 2048), {3, 16, 64, 300});
}

TEST_P(Ranks, OddShapesAndUnalignedOutputsLeaveTheirNeighboursAlone) {
  on_ranks(device(), 3, [](const Rank& rank) {
    const Communicator communicator = rank.connect(67, 203);
    for (const std::int64_t outputs : {1, 24, 203}) {
      const Weights part = own_shard(random_weights({{}, outputs, 384 + 64}), rank);
      const Linear layer(part, DType::bf16, rank.device());
      for (const std::int64_t tokens : {1, 17, 67})
        expect_sum(rank, communicator, {rank, part, layer, tokens}, 3);
    }
  });
}

/// Ranks are some tactics apart, so that they differ in every call.
void expect_tactics_to_sum(Device device, const LayerSpec& spec, std::int64_t tokens, std::size_t step) {
  const Weights whole = random_weights(spec);
  on_ranks(device, 2, [&](const Rank& rank) {
    const Communicator communicator = rank.connect(tokens, spec.outputs);
    const Weights part = own_shard(whole, rank);
    const std::vector<Linear> layers = all_tactics(part, spec.activation_dtype, rank.device());
    const std::size_t count = std::ranges::min(detail::Meeting(rank.group(), 60).gather(layers.size()));
    for (std::size_t index = 0; index < count; index += step)
      expect_sum(rank, communicator, {rank, part, layers[(index + 7 * rank.index()) % count], tokens});
  });
}

TEST_P(Ranks, TacticsNeedNotAgree) {
  for (const std::int64_t tokens : {13, 70}) expect_tactics_to_sum(device(), {{}, 80, 2048}, tokens, 11);
}

TEST_P(Ranks, LongEveryTacticSums) {
  for (const char* scheme : {"w4a16", "w4a8", "bf16"}) {
    for (const std::int64_t tokens : {21, 300})
      expect_tactics_to_sum(device(), {Scheme::parse(scheme), 80, 2048}, tokens, 1);
  }
}

/// These have a few more patches than half of an H100 has multiprocessors, so warpgroups sit out the last
/// round.
TEST_P(Ranks, LongEveryTacticSumsWhenTheLastPatchesAreNarrow) {
  expect_tactics_to_sum(device(), {{}, 9000, 512}, 40, 1);
  expect_tactics_to_sum(device(), {{}, 4500, 512}, 250, 1);
}

TEST_P(Ranks, OneMayFuseWhileAnotherDoesNot) {
  on_ranks(device(), 2, [](const Rank& rank) {
    const Communicator communicator = rank.connect(70, 80);
    const Weights part = own_shard(random_weights({{}, 80, 512}), rank);
    for (const std::int64_t tokens : {5, 70}) {
      const ShardCall call(rank, part, {part, DType::bf16, rank.device()}, tokens);
      const Tensor y(DType::bf16, tokens, 80, rank.device());
      rank.together([&](Stream stream) {
        if (rank.index() == 0) {
          call.enqueue(communicator, y.view(), stream);
        } else {
          communicator.all_reduce(call.trial.y(), y.view(), stream);
        }
      });
      EXPECT_TRUE(are_identical(values_of(y.view()), call.expected));
    }
  });
}

TEST_P(Ranks, OneRankIsAPlainProduct) {
  on_ranks(device(), 1, [](const Rank& rank) {
    const Communicator communicator = rank.connect(5, 64);
    EXPECT_EQ(communicator.transport(), Transport::none);
    const Weights weights = random_weights({{}, 64, 256});
    const ShardCall call(rank, weights, {weights, DType::bf16, rank.device()}, 5);
    expect_sum(rank, communicator, call);
    const Tensor y(DType::bf16, 5, 64, rank.device());
    communicator.all_reduce(call.trial.y(), y.view());
    EXPECT_TRUE(are_identical(values_of(y.view()), call.expected));
  });
}

/// Every pair of these bits, in places that differ between ranks on some rows and agree on others.
Tensor marker_values(DType dtype, const Rank& rank) {
  constexpr std::array<std::uint16_t, 6> markers{0x8000, 0x8001, 0x0001, 0xFFFF, 0x0000, 0x3C00};
  Tensor tensor(dtype, 6, 75, rank.device());
  std::vector<std::uint16_t> bits(6 * 75);
  for (int index = 0; index < std::ssize(bits); ++index) {
    const int column = index % 75;
    bits[index] = markers[((column % 2 == 0 ? column / 2 : column / 12) + index / 75 * rank.index()) % 6];
  }
  copy(tensor.buffer().data(), rank.device(), bits.data(), Device::cpu(), tensor.buffer().size());
  return tensor;
}

TEST_P(Ranks, NoBitsAreMistakenForAMarker) {
  for (const int ranks : counts()) {
    on_ranks(device(), ranks, [](const Rank& rank) {
      for (const std::int64_t one_shot_tokens : {0, 6}) {
        const Communicator communicator =
            rank.connect(6, 75, {.timeout_seconds = 20, .one_shot_tokens = one_shot_tokens});
        for (const DType dtype : {DType::f16, DType::bf16}) {
          const Tensor x = marker_values(dtype, rank);
          const Tensor y(dtype, 6, 80, constant(5), rank.device());
          const std::vector<float> expected = rank.sum_of(x.view());
          for (const Matrix& sum : {y.columns(0, 75), x.view()})
            rank.together([&](Stream stream) { communicator.all_reduce(x.view(), sum, stream); });
          communicator.check();
          EXPECT_TRUE(are_identical(values_of(y.columns(0, 75)), expected));
          EXPECT_TRUE(are_identical(values_of(x.view()), expected));
        }
      }
    });
  }
}

TEST_P(Ranks, AProductOfZerosOrNansFinishes) {
  on_ranks(device(), 2, [](const Rank& rank) {
    const Communicator communicator = rank.connect(70, 64);
    const Linear layer(random_weights({{}, 64, 256}), DType::bf16, rank.device());
    const Buffer workspace(layer.workspace_size(70), rank.device());
    for (const std::int64_t tokens : {0, 3, 70}) {
      const Tensor zeros(DType::bf16, tokens, 256, constant(0), rank.device());
      const Tensor nans(DType::bf16, tokens, 256, rank.device());
      const Tensor of_zeros(DType::bf16, tokens, 64, rank.device());
      const Tensor of_nans(DType::bf16, tokens, 64, constant(0), rank.device());
      rank.together([&](Stream stream) {
        const std::int64_t allocations = allocation_count();
        communicator.forward(layer, zeros.view(), of_zeros.view(), workspace.bytes(), stream);
        communicator.forward(layer, nans.view(), of_nans.view(), workspace.bytes(), stream);
        EXPECT_TRUE(!rank.device().is_cuda() || allocation_count() == allocations);
      });
      communicator.check();
      EXPECT_THAT(values_of(of_zeros.view()), ::testing::Each(0));
      EXPECT_TRUE(is_all_nan(of_nans.view()));
    }
  });
}

TEST_P(Ranks, ALateRankIsWaitedFor) {
  on_ranks(device(), 2, [](const Rank& rank) {
    const Communicator communicator = rank.connect(8, 64);
    const Weights part = own_shard(random_weights({{}, 64, 512}), rank);
    const ShardCall call(rank, part, {part, DType::bf16, rank.device()}, 8);
    const Tensor y(DType::bf16, 8, 64, rank.device());
    rank.together([&](Stream stream) {
      std::this_thread::sleep_for(std::chrono::seconds(2 * rank.index()));
      call.enqueue(communicator, y.view(), stream);
    });
    communicator.check();
    EXPECT_TRUE(are_identical(values_of(y.view()), call.expected));
  });
}

/// A CPU rank learns of the failure in the call itself, and a GPU rank once that has run.
void expect_failure(const Communicator& communicator, const std::function<void()>& call, const Matrix& y,
                    Stream stream, const std::string& cause) {
  EXPECT_THAT(
      [&] {
        call();
        synchronize(communicator.device(), stream);
        communicator.check();
      },
      refuses(ErrorCode::communication, cause));
  EXPECT_THAT(call, refuses(ErrorCode::communication, "the communicator has failed"));
  EXPECT_TRUE(is_all_nan(y));
}

TEST_P(Ranks, AnAbsentRankIsATimeOut) {
  for (const std::int64_t tokens : {8, 70}) {
    on_ranks(device(), 4, [&](const Rank& rank) {
      const Communicator communicator =
          rank.connect(tokens, 64, {.timeout_seconds = device().is_cuda() ? 0.3 : 1});
      const Weights part = own_shard(random_weights({{}, 64, 512}), rank);
      const ShardCall call(rank, part, {part, DType::bf16, rank.device()}, tokens);
      const Tensor y(DType::bf16, tokens, 64, constant(1), rank.device());
      rank.together([&](Stream stream) {
        if (rank.index() == 2) return;
        expect_failure(
            communicator, [&] { call.enqueue(communicator, y.view(), stream); }, y.view(), stream,
            "did not answer within");
      });
    });
  }
}

TEST_P(Ranks, RanksThatMakeDifferentCallsAllFail) {
  struct Odd {
    DType dtype;
    std::int64_t rows;
    std::int64_t columns;
    const char* words;
  };
  for (const Odd& odd :
       {Odd{DType::f16, 4, 64, "[4, 64] of f16"}, Odd{DType::bf16, 8, 32, "[8, 32] of bf16"},
        Odd{DType::bf16, 70, 64, "[70, 64] of bf16"}, Odd{DType::bf16, 0, 64, "[0, 64] of bf16"}}) {
    on_ranks(device(), 4, [&](const Rank& rank) {
      const Communicator communicator = rank.connect(70, 64);
      const Odd own = rank.index() == 1 ? odd : Odd{DType::bf16, 4, 64, ""};
      const Tensor y(own.dtype, own.rows, own.columns, constant(1), rank.device());
      rank.together([&](Stream stream) {
        expect_failure(
            communicator, [&] { communicator.all_reduce(y.view(), y.view(), stream); }, y.view(), stream,
            odd.words);
      });
    });
  }
}

TEST_P(Ranks, ABadCallIsRefusedAndDoesNoHarm) {
  on_ranks(device(), 2, [](const Rank& rank) {
    const Communicator communicator = rank.connect(4, 64);
    const Tensor tall(DType::bf16, 5, 64, rank.device());
    const Tensor wide(DType::bf16, 4, 65, rank.device());
    const Tensor floats(DType::f32, 4, 64, rank.device());
    const Tensor y(DType::bf16, 4, 64, constant(1), rank.device());
    const auto expect_refusal = [&](const ConstMatrix& from, const Matrix& to, const std::string& cause) {
      EXPECT_THAT([&] { communicator.all_reduce(from, to); }, refuses(ErrorCode::invalid_argument, cause));
    };
    if (rank.index() == 1) {
      expect_refusal(tall.view(), tall.view(), "made for at most [4, 64]");
      expect_refusal(wide.view(), wide.view(), "made for at most [4, 64]");
      expect_refusal(floats.view(), floats.view(), "sums f16 or bf16");
      expect_refusal(tall.view(), y.view(), "must be [5, 64]");
      expect_refusal(wide.columns(0, 64), wide.columns(1, 64), "overlap");
      expect_refusal(y.columns(0, 4).transposed(), wide.columns(0, 4), "rows must be contiguous");
      const Linear biased(random_weights({.scheme = {}, .outputs = 64, .inputs = 64, .has_bias = true}),
                          DType::bf16, rank.device());
      EXPECT_THAT([&] { communicator.forward(biased, wide.columns(0, 64), y.view(), {}); },
                  refuses(ErrorCode::invalid_argument, "only that of rank 0"));
    }
    rank.together([&](Stream stream) { communicator.all_reduce(y.view(), y.view(), stream); });
    EXPECT_THAT(values_of(y.view()), ::testing::Each(2));
  });
}

TEST_P(Ranks, AMistakeOfOneRankInTheSetUpReachesAll) {
  on_ranks(device(), 4, [](const Rank& rank) {
    const auto expect_refusal = [&](std::int64_t tokens, const CommunicatorOptions& options,
                                    const std::string& cause) {
      EXPECT_THAT([&] { return rank.index() == 3 ? rank.connect(tokens, 64, options) : rank.connect(8, 64); },
                  refuses(ErrorCode::invalid_argument, cause));
    };
    expect_refusal(9, {}, "max_tokens is 8 on rank 0 but 9 on rank 3");
    expect_refusal(8, {.one_shot_tokens = 2}, "one_shot_tokens is unset on rank 0 but 2 on rank 3");
    expect_refusal(8, {.timeout_seconds = 0}, "on rank 3, timeout_seconds must be");
    if (rank.device().is_cuda())
      expect_refusal(8, {.multiprocessors = 1000}, "on rank 3, multiprocessors is 1000");
    EXPECT_THAT([&] { return rank.connect(1 << 20, 1 << 20); },
                refuses(ErrorCode::invalid_argument, "at most"));
    EXPECT_EQ(rank.connect(8, 64).transport(),
              rank.device().is_cuda() ? Transport::peer_memory : Transport::all_gather);
  });
}

}  // namespace
}  // namespace garfish::testing
