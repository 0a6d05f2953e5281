#include "attention/self_attention.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <random>

#include "attention/execution/executor.h"
#include "tests/attention/passes.h"
#include "tests/attention/ranks.h"

namespace dsv::attention {
namespace {

using sparsity::RelativeError;

const at::Device kGpu(at::kCUDA, 0);

layout::Layout RandomBlocks(std::mt19937& random, int ranks) {
  layout::Layout blocks(kBlocks);
  for (layout::BlockLayout& block : blocks) block = RandomLayout(random, kHeads, ranks);
  return blocks;
}

// Padding at the end of the first clip's global tokens, and scattered among the second's.
Sequence WithGlobalTokens(const TokenGrid& grid, int64_t count, int64_t batch, at::Device device) {
  const at::Tensor index = at::arange(count);
  const at::Tensor mask = at::stack({index < count / 2, index % 3 != 1});
  return {grid, count, mask.narrow(0, 0, batch).to(device)};
}

// Trains through both stages on a new layout each step, beside a copy on one rank.
void CompareWithOneRank(const ProcessGroup& job, const SelfAttentionOptions& options, int steps,
                        std::mt19937& random) {
  const std::array<TokenGrid, 3> grids = {kGrid, {3, 3, 5}, {5, 6, 7}};
  SelfAttention together(options, job, job);
  SelfAttentionOptions on_one_rank = options;
  on_one_rank.nodes.clear();
  SelfAttention alone(on_one_rank, {}, {});
  std::set<bool> dispatches;
  for (int step = 1; step <= steps; ++step) {
    SCOPED_TRACE(testing::Message() << "step " << step);
    // Rounding in bf16 would let the two copies' predictors drift apart.
    if (options.dtype != at::kDouble) alone.LoadState(together.State());
    if (step > 2) together.SetLayout(RandomBlocks(random, job.size()));
    together.BeginStep(step);
    alone.BeginStep(step);
    for (int block = 0; block < kBlocks; ++block) {
      const TokenGrid& grid = step <= 3 ? kGrid : grids[random() % grids.size()];
      const int64_t batch = 1 + (step + block) % 2;
      Sequence sequence = {grid};
      if (random() % 2 == 0)
        sequence = WithGlobalTokens(grid, random() % 200 + 1, batch, options.device);
      if (random() % 4 == 0) sequence.global_mask.reset();
      const Rows rows = MakeRows(options, grid, batch, random(), sequence.global_tokens);
      ExpectPartOf(BothPasses(together, block, sequence, rows),
                   together.LocalTokens(sequence.tokens()),
                   BothPasses(alone, block, sequence, rows));
    }
    const StepReport report = together.EndStep();
    const StepReport expected = alone.EndStep();
    EXPECT_EQ(report.sparse, expected.sparse);
    EXPECT_EQ(report.density, expected.density);
    EXPECT_EQ(expected.bytes_sent, 0);
    if (options.dtype == at::kDouble) ExpectSameState(together, alone);
    if (!report.heads_changed || !together.controller()->sparse()) continue;
    for (const int64_t count : together.controller()->KeyCounts(0, kGrid.tokens())) {
      dispatches.insert(count == sparsity::kDenseHead);
    }
  }
  if (options.sparsity) {
    EXPECT_EQ(dispatches.size(), 2) << "dense and sparse heads should mix";
  }
}

void CheckRandomLayouts(int ranks, at::Device kind) {
  OnRanks(ranks, kind, [&](const ProcessGroup& job) {
    const at::Device device = OwnDevice(kind);
    std::mt19937 random(ranks);
    SelfAttentionOptions options = MakeOptions(device);
    // The first run has two nodes, and memory for some blocks' rows.
    for (int rank = 0; rank < ranks; ++rank) options.nodes.push_back(rank % 2);
    options.kept_row_bytes =
        6 * kGrid.tokens() * options.head_dim * c10::elementSize(options.dtype);
    const auto compare = [&](int steps) {
      CompareWithOneRank(job, options, steps, random);
      for (int& node : options.nodes) node = static_cast<int>(random() % 3);
      options.kept_row_bytes = random() % 2 == 0 ? 0 : 1 << 30;
    };
    compare(11);
    (*options.sparsity)["grouping"] = "position";
    compare(5);
    (*options.sparsity)["selector"] = "window";
    (*options.sparsity)["tail"] = "false";
    compare(4);
    options.sparsity->erase("grouping");
    (*options.sparsity)["selector"] = "full_rank";
    (*options.sparsity)["tail"] = "true";
    if (device.is_cpu()) (*options.sparsity)["group_size"] = "64";
    compare(4);
    options.sparsity.reset();
    compare(4);
  });
}

class RandomLayouts : public testing::TestWithParam<int> {};
TEST_P(RandomLayouts, EqualOneRank) { CheckRandomLayouts(GetParam(), at::kCPU); }
INSTANTIATE_TEST_SUITE_P(Gloo, RandomLayouts, testing::Range(1, 6));

TEST(SelfAttention, RandomLayoutsEqualOneRankInBfloat16) {
  OnRanks(2, at::kCPU, [](const ProcessGroup& job) {
    std::mt19937 random(job.size());
    CompareWithOneRank(job, MakeOptions(at::kCPU, /*low_precision=*/true), 4, random);
  });
}

class RandomLayoutsOnGpu : public testing::TestWithParam<int> {};
TEST_P(RandomLayoutsOnGpu, EqualOneRank) { CheckRandomLayouts(GetParam(), kGpu); }
INSTANTIATE_TEST_SUITE_P(Nccl, RandomLayoutsOnGpu, testing::Values(2, 4));

// Ranks and parts end inside cells and between them, and global tokens follow a ragged one.
void CheckSeveralCells(at::Device kind) {
  OnRanks(3, kind, [&](const ProcessGroup& job) {
    const at::Device device = OwnDevice(kind);
    constexpr TokenGrid kLarge = {11, 33, 47};
    SelfAttentionOptions options = MakeOptions(device);
    options.max_tokens = kLarge.tokens();
    options.sparsity = {
        {"density", "0.04"}, {"group_size", "256"}, {"max_dense_steps", "0"}, {"ramp_steps", "0"}};
    SelfAttention alone(options, {}, {});
    options.nodes = {0, 0, 1};
    SelfAttention together(options, job, job);
    const Sequence sequence = WithGlobalTokens(kLarge, 40, 1, device);
    const Rows rows = MakeRows(options, kLarge, 1, 1, sequence.global_tokens);
    const Results expected = BothPasses(alone, 0, sequence, rows);
    together.SetLayout(layout::Layout(kBlocks, {{0, 1, 0, 0.1, true},
                                                {0, 0, 0.1, 0.98, true},
                                                {0, 1, 0.98, 1},
                                                {1, 2, 0, 0.48, true},
                                                {1, 1, 0.48, 0.6, true},
                                                {1, 0, 0.6, 1},
                                                {2, 2, 0, 0.2, true},
                                                {2, 1, 0.2, 0.97},
                                                {2, 2, 0.97, 0.99, true},
                                                {2, 0, 0.99, 1}}));
    ExpectPartOf(BothPasses(together, 0, sequence, rows), together.LocalTokens(sequence.tokens()),
                 expected);
  });
}

TEST(SelfAttention, SeveralCellsEqualOneRank) { CheckSeveralCells(at::kCPU); }
TEST(SelfAttentionOnGpu, SeveralCellsEqualOneRank) { CheckSeveralCells(kGpu); }

TEST(SelfAttention, HeadsAreSummedUpAtTheDensityThatTheJobRuns) {
  OnRanks(2, at::kCPU, [](const ProcessGroup& job) {
    SelfAttentionOptions options = MakeOptions();
    options.sparsity = {{"tolerance", "0.3"}, {"max_dense_steps", "1"}, {"ramp_steps", "0"}};
    SelfAttention attention(options, job, {});
    // One clip in four is noisy and diffuse, and only one of the two groups sees it.
    const Sequence sequence = {.video = kGrid, .noise_levels = {0.1, job.rank() == 0 ? 0.1 : 0.9}};
    const Rows rows = MakeRows(options, kGrid, 2, 1);
    if (job.rank() == 1) rows.query[1].mul_(0.3);
    const auto step = [&](int64_t number) {
      attention.BeginStep(number);
      for (int block = 0; block < kBlocks; ++block) BothPasses(attention, block, sequence, rows);
      return attention.EndStep().density;
    };
    const auto mean_density = [&](const std::vector<double>& band_shares) {
      double sum = 0;
      for (const auto& head : attention.controller()->Summary(band_shares)) sum += head.density;
      return sum / (kBlocks * kHeads);
    };
    step(1);
    EXPECT_THAT(attention.BandShares(), testing::ElementsAre(0.75, 0, 0.25));
    const double summed_up = mean_density(attention.BandShares());
    EXPECT_GT(std::abs(summed_up - mean_density({})), 1e-6) << "the pooled budgets must differ";
    EXPECT_NEAR(step(2), summed_up, 1e-12);

    SelfAttention resumed(options, job, {});
    resumed.LoadState(attention.State());
    EXPECT_EQ(resumed.BandShares(), attention.BandShares());
  });
}

TEST(SelfAttention, AClipGetsItsOwnNoiseLevelsBudgetInAnyBatch) {
  SelfAttentionOptions options = MakeOptions();
  options.sparsity = {{"tolerance", "0.3"}, {"max_dense_steps", "1"}, {"ramp_steps", "0"}};
  SelfAttention attention(options, {}, {});
  const Rows rows = MakeRows(options, kGrid, 2, 1);
  rows.query[1].mul_(0.3);
  const Sequence sequence = {.video = kGrid, .noise_levels = {0.1, 0.9}};
  attention.BeginStep(1);
  BothPasses(attention, 0, sequence, rows);
  attention.EndStep();
  const auto key_counts = [&](double level) {
    return attention.controller()->KeyCounts(0, kGrid.tokens(), sparsity::NoiseBand(level));
  };
  ASSERT_NE(key_counts(0.1), key_counts(0.9));

  const Results together = BothPasses(attention, 0, sequence, rows);
  for (const int64_t clip : {0, 1}) {
    const auto one = [&](const at::Tensor& all) { return all.narrow(0, clip, 1); };
    const Rows alone = {one(rows.query), one(rows.key), one(rows.value), one(rows.output_gradient)};
    ExpectPartOf(BothPasses(attention, 0,
                            {.video = kGrid, .noise_levels = {sequence.noise_levels[clip]}}, alone),
                 {0, kGrid.tokens()},
                 {one(together[0]), one(together[1]), one(together[2]), one(together[3])});
  }
}

// Both passes of block 0 on this rank's tokens, and what the forward pass kept.
std::pair<Results, AttentionRecord> PassesWith(SelfAttention& attention, const Sequence& sequence,
                                               const Rows& whole, const CallOptions& call) {
  const Rows rows = Part(whole, attention.LocalTokens(sequence.tokens()));
  const AttentionRecord record =
      attention.Forward(0, rows.query, rows.key, rows.value, sequence, call);
  const InputGradients of =
      attention.Backward(record, rows.query, rows.key, rows.value, rows.output_gradient);
  return {{record.output, of.query, of.key, of.value}, record};
}

void CheckPairedPasses(at::Device kind) {
  OnRanks(2, kind, [&](const ProcessGroup& job) {
    const SelfAttentionOptions options = MakeOptions(OwnDevice(kind));
    SelfAttention together(options, job, job);
    SelfAttention alone(options, {}, {});
    for (int step = 1; step <= 2; ++step) TrainOneStep(together, options, step);
    alone.LoadState(together.State());
    std::mt19937 random(options.seed);
    together.SetLayout(RandomBlocks(random, 2));
    const Sequence sequence = WithGlobalTokens(kGrid, 9, 1, options.device);
    const Rows first = MakeRows(options, kGrid, 1, 7, 9);
    const Rows second = MakeRows(options, kGrid, 1, 8, 9);
    const auto second_after_first = [&](SelfAttention& attention) {
      const AttentionRecord record = PassesWith(attention, sequence, first, {}).second;
      return PassesWith(attention, sequence, second, {.paired = record.kept}).first;
    };
    const Results paired = second_after_first(alone);
    ExpectPartOf(second_after_first(together), together.LocalTokens(sequence.tokens()), paired);
    EXPECT_GT(RelativeError(paired[0], BothPasses(alone, 0, sequence, second)[0]), 0.03)
        << "on its own, the second pass selects other keys";

    const Rows both = {at::cat({first.query, second.query}), at::cat({first.key, second.key}),
                       at::cat({first.value, second.value}),
                       at::cat({first.output_gradient, second.output_gradient})};
    Sequence batch = sequence;
    batch.global_mask = sequence.global_mask.repeat({2, 1});
    Results in_batch = PassesWith(together, batch, both, {.same_as = {0, 0}}).first;
    for (at::Tensor& result : in_batch) result = result.narrow(0, 1, 1);
    ExpectPartOf(in_batch, together.LocalTokens(sequence.tokens()), paired);
  });
}

TEST(SelfAttention, PairedPassesShareOneSelection) { CheckPairedPasses(at::kCPU); }
TEST(SelfAttentionOnGpu, PairedPassesShareOneSelection) { CheckPairedPasses(kGpu); }

void CheckExactForward(at::Device kind) {
  OnRanks(2, kind, [&](const ProcessGroup& job) {
    SelfAttentionOptions options = MakeOptions(OwnDevice(kind));
    (*options.sparsity)["density"] = "0.3";
    SelfAttention attention(options, job, job);
    for (int step = 1; step <= 2; ++step) TrainOneStep(attention, options, step);
    const Sequence sequence = WithGlobalTokens(kGrid, 9, 2, options.device);
    const Rows rows = MakeRows(options, kGrid, 2, 7, 9);
    Results expected = BothPasses(attention, 0, sequence, rows);
    const at::Tensor exact = PassesWith(attention, sequence, rows, {.dense = true}).first[0];
    ASSERT_GT(RelativeError(expected[0], exact), 0.03);
    expected[0] = exact;
    attention.RequireExactForward();
    ExpectPartOf(BothPasses(attention, 0, sequence, rows), {0, exact.size(1)}, expected);
  });
}

TEST(SelfAttention, AnExactForwardPassKeepsTheSparseGradient) { CheckExactForward(at::kCPU); }
TEST(SelfAttentionOnGpu, AnExactForwardPassKeepsTheSparseGradient) { CheckExactForward(kGpu); }

// Some GPU kernels mishandle a last tile that is half full when every logit is very low.
void CheckVeryLowLogits(at::Device device) {
  OnRanks(1, device, [&](const ProcessGroup&) {
    SelfAttentionOptions options = MakeOptions(device, /*low_precision=*/true);
    options.sparsity.reset();
    SelfAttentionOptions exact = options;
    exact.device = at::kCPU;
    exact.dtype = at::kDouble;
    for (const int64_t tokens : {64, 448, 1000}) {
      const TokenGrid grid = {1, 1, tokens};
      const Rows rows = MakeRows(options, grid, 1, 1);
      rows.query.select(3, 127).fill_(-1024);
      rows.key.select(3, 127).fill_(2);
      const auto widened = [](const at::Tensor& tensor) {
        return tensor.to(at::kCPU, at::kDouble);
      };
      SelfAttention actual(options, {}, {});
      SelfAttention expected(exact, {}, {});
      ExpectPartOf(BothPasses(actual, 0, {grid}, rows), {0, tokens},
                   BothPasses(expected, 0, {grid},
                              {widened(rows.query), widened(rows.key), widened(rows.value),
                               widened(rows.output_gradient)}));
    }
  });
}

TEST(SelfAttention, DenseHeadsBearVeryLowLogits) { CheckVeryLowLogits(at::kCPU); }
TEST(SelfAttentionOnGpu, DenseHeadsBearVeryLowLogits) { CheckVeryLowLogits(kGpu); }

void CheckAgainstMaskedAttention(at::Device device, int64_t global_tokens) {
  OnRanks(1, device, [&](const ProcessGroup&) {
    SelfAttentionOptions options = MakeOptions(device);
    (*options.sparsity)["tail"] = "false";
    (*options.sparsity)["density"] = "0.7";
    SelfAttention attention(options, {}, {});
    for (int step = 1; step <= 2; ++step) TrainOneStep(attention, options, step);
    const sparsity::Controller* controller = attention.controller();
    const std::vector<int64_t> key_counts = controller->KeyCounts(0, kGrid.tokens());
    ASSERT_THAT(key_counts, testing::Contains(sparsity::kDenseHead));
    ASSERT_THAT(key_counts, testing::Contains(testing::Ne(sparsity::kDenseHead)));

    const Rows rows = MakeRows(options, kGrid, 2, 99, global_tokens);
    const Sequence sequence =
        global_tokens > 0 ? WithGlobalTokens(kGrid, global_tokens, 2, device) : Sequence{kGrid};
    const at::Tensor allowed =
        at::ones({2, kHeads, sequence.tokens(), sequence.tokens()}, at::kBool);
    if (global_tokens > 0) {
      allowed.slice(3, kGrid.tokens()).copy_(sequence.global_mask.view({2, 1, 1, -1}));
    }
    const at::Tensor in_grid = allowed.slice(2, 0, kGrid.tokens()).slice(3, 0, kGrid.tokens());
    SelfAttention untrained(options, {}, {});
    for (const bool dense : {true, false}) {
      for (int64_t head = 0; head < kHeads && !dense; ++head) {
        if (key_counts[head] == sparsity::kDenseHead) continue;
        const auto [selected, order] = SelectedKeys(*controller, head, rows);
        in_grid.select(1, head).scatter_(1, order.mT().to(at::kCPU, at::kLong).expand_as(selected),
                                         selected.cpu());
      }
      Results expected = MaskedPasses(rows, allowed);
      for (at::Tensor& result : expected) result = result.to(options.dtype);
      ExpectPartOf(BothPasses(dense ? untrained : attention, 0, sequence, rows),
                   {0, sequence.tokens()}, expected);
    }
  });
}

TEST(SelfAttention, MixedHeadsEqualMaskedAttention) { CheckAgainstMaskedAttention(at::kCPU, 0); }
TEST(SelfAttention, GlobalTokensEqualMaskedAttention) { CheckAgainstMaskedAttention(at::kCPU, 77); }
TEST(SelfAttentionOnGpu, MixedHeadsEqualMaskedAttention) { CheckAgainstMaskedAttention(kGpu, 0); }
TEST(SelfAttentionOnGpu, GlobalTokensEqualMaskedAttention) {
  CheckAgainstMaskedAttention(kGpu, 300);
}

// Other cards take FlashAttention for dense heads, and the memory-efficient kernel under a mask.
TEST(SelfAttentionOnGpu, DenseHeadsAreRightWithoutCudnn) {
  at::globalContext().setSDPUseCuDNN(false);
  CheckVeryLowLogits(kGpu);
  CheckAgainstMaskedAttention(kGpu, 300);
  at::globalContext().setSDPUseCuDNN(true);
}

void CheckChunksAndOffloading(at::Device kind) {
  OnRanks(2, kind, [&](const ProcessGroup& job) {
    const at::Device device = OwnDevice(kind);
    SelfAttentionOptions options = MakeOptions(device);
    (*options.sparsity)["dense_above"] = "1";
    SelfAttention alone(options, {}, {});
    TrainOneStep(alone, options, 1);
    const sparsity::Controller* controller = alone.controller();
    layout::BlockLayout items = layout::AllGatherLayout(kHeads, 2);
    for (layout::WorkItem& item : items) item.selective = item.rank == 0;
    const Schedule schedule = MakeSchedule(items, controller->KeyCounts(0, kGrid.tokens()),
                                           {.ranks = 2,
                                            .video = kGrid,
                                            .group_size = controller->group_size(),
                                            .groups_by_content = true,
                                            .chunk_queries = 1});
    EXPECT_EQ(schedule.rounds.size(), kHeads);

    Network network(job, device);
    TaskRunner runner(controller, device, /*selection_bytes=*/0);
    const Rows whole = MakeRows(options, kGrid, 2, 5);
    const Rows rows = Part(whole, schedule.shards[job.rank()]);
    const LocalInputs inputs = {rows.query, rows.key, rows.value};
    const PassRecord record =
        RunForward(network, runner, {0, {kGrid}, controller->KeyCounts(0, kGrid.tokens())},
                   ExchangePlans(network, /*tail=*/true).For(schedule, 2), inputs,
                   /*kept_row_bytes=*/0);
    const InputGradients of = RunBackward(network, runner, record, inputs, rows.output_gradient);
    ExpectPartOf({record.output, of.query, of.key, of.value}, schedule.shards[job.rank()],
                 BothPasses(alone, 0, {kGrid}, whole));
    EXPECT_GT(runner.TakeStopwatch().Seconds(), 0);
  });
}

TEST(Executor, HeadChunksAndOffloadingChangeNothing) { CheckChunksAndOffloading(at::kCPU); }
TEST(ExecutorOnGpu, HeadChunksAndOffloadingChangeNothing) { CheckChunksAndOffloading(kGpu); }

TEST(SelfAttention, DataParallelGroupsLearnWhatOneRankDoes) {
  OnRanks(4, at::kCPU, [](trainer::Rendezvous& rendezvous) {
    const ProcessGroup& job = rendezvous.all();
    SelfAttentionOptions options = MakeOptions();
    (*options.sparsity)["max_dense_steps"] = "3";  // Step 2 learns without a profile.
    SelfAttention together(options, job, rendezvous.Split(job.rank() / 2));
    SelfAttention alone(options, {}, {});
    for (int step = 1; step <= 5; ++step) {
      together.BeginStep(step);
      alone.BeginStep(step);
      // The second group has fewer clips than the first, and in the last step none.
      for (int clip = 0; clip < (step == 5 ? 1 : 3); ++clip) {
        const TokenGrid grid = clip == 1 ? TokenGrid{5, 6, 7} : kGrid;
        const Rows rows = MakeRows(options, grid, 1, 3 * step + clip);
        for (int block = 0; block < kBlocks; ++block) {
          const Results expected = BothPasses(alone, block, {grid}, rows);
          if (clip % 2 != job.rank() / 2) continue;
          ExpectPartOf(BothPasses(together, block, {grid}, rows),
                       together.LocalTokens(grid.tokens()), expected);
        }
      }
      EXPECT_NEAR(together.EndStep().density, alone.EndStep().density, 1e-12);
      ExpectSameState(together, alone);
    }
  });
}

TEST(SelfAttention, ResumesOnAnotherRankCountAndMeasuresKeyUnions) {
  OnRanks(2, at::kCPU, [](const ProcessGroup& job) {
    SelfAttentionOptions options = MakeOptions();
    (*options.sparsity)["max_dense_steps"] = "2";
    SelfAttention unbroken(options, {}, {});
    TrainOneStep(unbroken, options, 1);
    SelfAttention resumed(options, job, job);
    resumed.LoadState(unbroken.State());
    for (int step = 2; step <= 3; ++step) TrainOneStep(unbroken, options, step);
    TrainOneStep(resumed, options, 2);
    resumed.BeginStep(3);
    for (int block = 0; block < kBlocks; ++block) {
      BothPasses(resumed, block, {kGrid}, MakeRows(options, kGrid, 1, 3 * kBlocks + block));
    }
    const StepReport report = resumed.EndStep();
    ExpectSameState(resumed, unbroken);

    ASSERT_TRUE(report.heads_changed);
    const sparsity::HeadSummary sharpest = resumed.controller()->Summary()[kHeads - 1];
    ASSERT_EQ(sharpest.key_unions.size(), 2U);
    EXPECT_GE(sharpest.key_unions[0], sharpest.key_unions[1]);
    EXPECT_GE(sharpest.key_unions[1], 0.25);
  });
}

TEST(SelfAttention, RebalancesByItselfAndChangesNoResult) {
  OnRanks(2, at::kCPU, [](const ProcessGroup& job) {
    SelfAttentionOptions options = MakeOptions();
    options.rebalances = true;
    options.calibration->costs = {.dense_seconds_per_pair = 1e-6, .sparse_seconds_per_pair = 1e-6};
    SelfAttention together(options, job, job);
    SelfAttention alone(options, {}, {});
    const layout::Layout first = together.layout();
    for (int step = 1; step <= 2; ++step) {
      TrainOneStep(together, options, step);
      TrainOneStep(alone, options, step);
    }
    EXPECT_NE(together.layout(), first);
    const Rows rows = MakeRows(options, kGrid, 1, 9);
    ExpectPartOf(BothPasses(together, 0, {kGrid}, rows), together.LocalTokens(kGrid.tokens()),
                 BothPasses(alone, 0, {kGrid}, rows));
  });
}

TEST(SelfAttention, RefusesInvalidLayoutsAndWrongShapes) {
  const SelfAttentionOptions options = MakeOptions();
  SelfAttention attention(options, {}, {});
  std::mt19937 random(options.seed);
  const layout::Layout valid = RandomBlocks(random, 1);
  attention.SetLayout(valid);
  EXPECT_THROW(attention.SetLayout(layout::Layout(kBlocks, layout::UlyssesLayout(kHeads, 2))),
               c10::Error);
  layout::Layout gap = valid;
  gap[1].pop_back();
  EXPECT_THROW(attention.SetLayout(gap), c10::Error);
  EXPECT_EQ(attention.layout(), valid);
  TrainOneStep(attention, options, 1);

  const Rows rows = MakeRows(options, kGrid, 1, 1);
  EXPECT_THROW(attention.Forward(0, rows.query, rows.key, rows.value, {TokenGrid{5, 6, 7}}),
               c10::Error);
  EXPECT_THROW(attention.Forward(kBlocks, rows.query, rows.key, rows.value, {kGrid}), c10::Error);
}

}  // namespace
}  // namespace dsv::attention
