#include "worker/engine/job_attention.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <random>

#include "attention/executor.h"
#include "common/layout.h"
#include "kernels/selection.h"
#include "tests/attention/sparsity/structured_heads.h"
#include "tests/worker/engine/ranks.h"
#include "worker/engine/sparsity_protos.h"

namespace dsv::trainer {
namespace {

using sparsity::RelativeError;
using sparsity::Rows;
using sparsity::TokenGrid;
using testing::HasSubstr;

constexpr int kBlocks = 2;
constexpr int kHeads = 3;
constexpr TokenGrid kGrid = {5, 9, 11};
const at::Device kGpu(at::kCUDA, 0);

// Low precision takes the sizes of the Hopper kernels.
JobAttentionOptions MakeOptions(at::Device device = at::kCPU, bool low_precision = false) {
  const bool exact = device.is_cpu() && !low_precision;
  v1::SparsitySpec spec;
  spec.set_density(0.55);
  spec.set_dense_above(0.4);
  spec.set_group_size(exact ? 32 : 128);
  spec.set_max_dense_steps(1);
  spec.set_ramp_steps(1);
  return {.blocks = kBlocks,
          .heads = kHeads,
          .head_dim = exact ? 24 : 128,
          .device = device,
          .dtype = exact ? at::kDouble : at::kBFloat16,
          .sparsity = spec,
          .seed = 7,
          .steps = 100,
          .max_tokens = kGrid.tokens(),
          .calibration = v1::Calibration()};
}

Rows MakeRows(const JobAttentionOptions& options, const TokenGrid& grid, int64_t batch,
              uint64_t seed) {
  Rows rows = sparsity::StructuredRows(grid, batch, options.heads, options.head_dim, seed);
  for (at::Tensor* tensor : {&rows.query, &rows.key, &rows.value, &rows.output_gradient}) {
    *tensor = tensor->to(options.device, options.dtype);
  }
  return rows;
}

Rows Part(const Rows& rows, TokenRange range) {
  const auto part = [&](const at::Tensor& all) { return all.narrow(1, range.begin, range.size()); };
  return {part(rows.query), part(rows.key), part(rows.value), part(rows.output_gradient)};
}

// The output, then the gradients of query, key and value.
using Results = std::array<at::Tensor, 4>;

Results BothPasses(JobAttention& attention, int64_t block, const TokenGrid& grid,
                   const Rows& whole) {
  const Rows rows = Part(whole, attention.LocalTokens(grid.tokens()));
  const AttentionRecord record = attention.Forward(block, rows.query, rows.key, rows.value, grid);
  const InputGradients gradients =
      attention.Backward(record, rows.query, rows.key, rows.value, rows.output_gradient);
  return {record.output, gradients.query, gradients.key, gradients.value};
}

void ExpectPartOf(const Results& part, TokenRange range, const Results& whole) {
  const double tolerance = whole[0].scalar_type() == at::kDouble ? 1e-9 : 2e-2;
  for (size_t i = 0; i < part.size(); ++i) {
    EXPECT_LT(RelativeError(part[i], whole[i].narrow(1, range.begin, range.size())), tolerance)
        << "result " << i;
  }
}

void ExpectSameState(const JobAttention& actual, const JobAttention& expected) {
  const auto state = actual.State();
  for (const auto& [name, tensor] : expected.State()) {
    EXPECT_LT(RelativeError(state.at(name), tensor), 1e-9) << name;
  }
}

// Whole heads, heads cut anywhere, and heads cut where the shards are, with either transfer.
v1::Layout RandomLayout(std::mt19937& random, int ranks, int64_t version) {
  v1::Layout layout;
  layout.set_version(version);
  layout.set_ranks(ranks);
  for (int index = 0; index < kBlocks; ++index) {
    v1::BlockLayout& block = *layout.add_blocks();
    const bool by_shards = random() % 4 == 0;
    for (int head = 0; head < kHeads; ++head) {
      std::set<double> ends = {1};
      for (int cut = 1; cut < (by_shards ? ranks : static_cast<int>(random() % 3 + 1) + head % 2);
           ++cut) {
        ends.insert(by_shards ? ShardFraction(cut, ranks) : (random() % 99 + 1) / 100.0);
      }
      double begin = 0;
      int shard = 0;
      for (const double end : ends) {
        const int rank = by_shards ? shard++ : static_cast<int>(random() % ranks);
        AddWorkItem(block, head, std::exchange(begin, end), end, rank,
                    random() % 3 == 0 ? v1::KEY_TRANSFER_ALL : v1::KEY_TRANSFER_SELECTED);
      }
    }
  }
  return layout;
}

// Trains through both stages on a new layout each step, beside a copy on one rank.
void CompareWithOneRank(const ProcessGroup& job, const JobAttentionOptions& options, int steps,
                        std::mt19937& random) {
  const std::array<TokenGrid, 3> grids = {kGrid, {3, 3, 5}, {5, 6, 7}};
  JobAttention together(options, job, job);
  JobAttention alone(options, {}, {});
  std::set<bool> dispatches;
  for (int step = 1; step <= steps; ++step) {
    SCOPED_TRACE(testing::Message() << "step " << step);
    // Rounding in bf16 would let the two copies' predictors drift apart.
    if (options.dtype != at::kDouble) alone.LoadState(together.State());
    if (step > 2) {
      EXPECT_TRUE(together.SetLayout(RandomLayout(random, job.size(), step)).ok());
    }
    together.BeginStep(step);
    alone.BeginStep(step);
    for (int block = 0; block < kBlocks; ++block) {
      const TokenGrid& grid = step <= 3 ? kGrid : grids[random() % grids.size()];
      const Rows rows = MakeRows(options, grid, 1 + (step + block) % 2, random());
      ExpectPartOf(BothPasses(together, block, grid, rows), together.LocalTokens(grid.tokens()),
                   BothPasses(alone, block, grid, rows));
    }
    const AttentionReport report = together.EndStep();
    const AttentionReport expected = alone.EndStep();
    EXPECT_EQ(report.stage, expected.stage);
    EXPECT_EQ(report.density, expected.density);
    EXPECT_EQ(expected.bytes_sent, 0);
    if (options.dtype == at::kDouble) ExpectSameState(together, alone);
    if (!report.snapshot) continue;
    for (const v1::HeadSparsity& head : report.snapshot->blocks(0).heads()) {
      if (report.snapshot->stage() == v1::STAGE_SPARSE) dispatches.insert(head.dense());
    }
  }
  if (options.sparsity) {
    EXPECT_EQ(dispatches.size(), 2) << "dense and sparse heads should mix";
  }
}

void CheckRandomLayouts(int ranks, at::Device device) {
  OnRanks(ranks, device, [&](const ProcessGroup& job) {
    std::mt19937 random(ranks);
    JobAttentionOptions options = MakeOptions(device);
    CompareWithOneRank(job, options, 11, random);
    options.sparsity->set_selector(v1::SELECTOR_WINDOW);
    options.sparsity->set_tail(false);
    options.layout_policy = v1::LAYOUT_POLICY_ALL_GATHER;
    CompareWithOneRank(job, options, 4, random);
    options.sparsity->set_selector(v1::SELECTOR_FULL_RANK);
    options.sparsity->set_tail(true);
    if (device.is_cpu()) options.sparsity->set_group_size(64);
    CompareWithOneRank(job, options, 4, random);
    options.sparsity.reset();
    CompareWithOneRank(job, options, 4, random);
  });
}

class RandomLayouts : public testing::TestWithParam<int> {};
TEST_P(RandomLayouts, EqualOneRank) { CheckRandomLayouts(GetParam(), at::kCPU); }
INSTANTIATE_TEST_SUITE_P(Gloo, RandomLayouts, testing::Range(1, 6));

TEST(JobAttention, RandomLayoutsEqualOneRankInBfloat16) {
  OnRanks(2, at::kCPU, [](const ProcessGroup& job) {
    std::mt19937 random(job.size());
    CompareWithOneRank(job, MakeOptions(at::kCPU, /*low_precision=*/true), 4, random);
  });
}

class RandomLayoutsOnGpu : public testing::TestWithParam<int> {};
TEST_P(RandomLayoutsOnGpu, EqualOneRank) { CheckRandomLayouts(GetParam(), kGpu); }
INSTANTIATE_TEST_SUITE_P(Nccl, RandomLayoutsOnGpu, testing::Values(2, 4));

void TrainOneStep(JobAttention& attention, const JobAttentionOptions& options, int step) {
  attention.BeginStep(step);
  for (int block = 0; block < kBlocks; ++block) {
    BothPasses(attention, block, kGrid, MakeRows(options, kGrid, 1, step * kBlocks + block));
  }
  attention.EndStep();
}

// A controller in the state that `attention` is in.
std::unique_ptr<sparsity::Controller> ControllerOf(const JobAttention& attention,
                                                   const JobAttentionOptions& options) {
  sparsity::Options settings = ToSparsityOptions(options, 1);
  settings.dense_above = options.sparsity->dense_above();
  auto controller = std::make_unique<sparsity::Controller>(settings);
  controller->LoadState(attention.State());
  return controller;
}

// bool [batch, groups, keys].
at::Tensor SelectedKeys(const sparsity::Controller& controller, int64_t head, const Rows& rows) {
  const sparsity::HeadSet one = {0, {head}};
  const auto of_head = [&](const at::Tensor& all) {
    return all.narrow(2, head, 1).transpose(1, 2);
  };
  const at::Tensor selection = controller.Select(
      one, {of_head(rows.query)}, controller.scorer().KeyFeatures(one, of_head(rows.key)), kGrid);
  return kernels::UnpackSelection(selection, kGrid.tokens()).squeeze(1);
}

void CheckAgainstMaskedAttention(at::Device device) {
  OnRanks(1, device, [&](const ProcessGroup&) {
    JobAttentionOptions options = MakeOptions(device);
    options.sparsity->set_tail(false);
    JobAttention attention(options, {}, {});
    for (int step = 1; step <= 2; ++step) TrainOneStep(attention, options, step);
    const auto controller = ControllerOf(attention, options);
    const std::vector<int64_t> key_counts = controller->KeyCounts(0, kGrid.tokens());
    ASSERT_THAT(key_counts, testing::Contains(sparsity::kDenseHead));
    ASSERT_THAT(key_counts, testing::Contains(testing::Ne(sparsity::kDenseHead)));

    const Rows rows = MakeRows(options, kGrid, 2, 99);
    const at::Tensor allowed = at::ones({2, kHeads, kGrid.tokens(), kGrid.tokens()}, at::kBool);
    JobAttention untrained(options, {}, {});
    for (const bool dense : {true, false}) {
      for (int64_t head = 0; head < kHeads && !dense; ++head) {
        if (key_counts[head] == sparsity::kDenseHead) continue;
        allowed.select(1, head).copy_(SelectedKeys(*controller, head, rows)
                                          .repeat_interleave(controller->group_size(), 1)
                                          .narrow(1, 0, kGrid.tokens()));
      }
      std::vector<at::Tensor> inputs = {rows.query, rows.key, rows.value};
      for (at::Tensor& input : inputs) {
        input = input.to(at::kCPU, at::kDouble).detach().requires_grad_();
      }
      const at::Tensor logits =
          at::einsum("bqhd,bkhd->bhqk", {inputs[0], inputs[1]}) / std::sqrt(options.head_dim);
      const at::Tensor output = at::einsum(
          "bhqk,bkhd->bqhd", {logits.masked_fill(~allowed, -INFINITY).softmax(-1), inputs[2]});
      output.backward(rows.output_gradient.to(output.options()));
      Results expected = {output.detach(), inputs[0].grad(), inputs[1].grad(), inputs[2].grad()};
      for (at::Tensor& result : expected) result = result.to(options.dtype);
      ExpectPartOf(BothPasses(dense ? untrained : attention, 0, kGrid, rows), {0, kGrid.tokens()},
                   expected);
    }
  });
}

TEST(JobAttention, MixedHeadsEqualMaskedAttention) { CheckAgainstMaskedAttention(at::kCPU); }
TEST(SelfAttentionOnGpu, MixedHeadsEqualMaskedAttention) { CheckAgainstMaskedAttention(kGpu); }

void CheckChunksAndOffloading(at::Device device) {
  OnRanks(2, device, [&](const ProcessGroup& job) {
    JobAttentionOptions options = MakeOptions(device);
    options.sparsity->set_dense_above(1);
    JobAttention alone(options, {}, {});
    TrainOneStep(alone, options, 1);
    const auto controller = ControllerOf(alone, options);
    v1::BlockLayout layout = AllGatherBlockLayout(kHeads, 2);
    for (v1::WorkItem& item : *layout.mutable_items()) {
      if (item.rank() == 0) item.set_key_transfer(v1::KEY_TRANSFER_SELECTED);
    }
    const Schedule schedule = MakeSchedule(layout, controller->KeyCounts(0, kGrid.tokens()),
                                           {.ranks = 2,
                                            .tokens = kGrid.tokens(),
                                            .group_size = controller->group_size(),
                                            .chunk_queries = 1});
    EXPECT_EQ(schedule.rounds.size(), kHeads);

    Network network = {job, device};
    TaskRunner runner(controller.get(), device, /*selection_bytes=*/0);
    const Rows whole = MakeRows(options, kGrid, 2, 5);
    const Rows rows = Part(whole, schedule.shards[job.rank()]);
    const LocalInputs inputs = {rows.query, rows.key, rows.value};
    const AttentionRecord record = RunForward(network, runner, {0, kGrid}, schedule, inputs);
    const InputGradients of = RunBackward(network, runner, record, inputs, rows.output_gradient);
    ExpectPartOf({record.output, of.query, of.key, of.value}, schedule.shards[job.rank()],
                 BothPasses(alone, 0, kGrid, whole));
    EXPECT_GT(runner.TakeStopwatch().Seconds(), 0);
  });
}

TEST(Executor, HeadChunksAndOffloadingChangeNothing) { CheckChunksAndOffloading(at::kCPU); }
TEST(ExecutorOnGpu, HeadChunksAndOffloadingChangeNothing) { CheckChunksAndOffloading(kGpu); }

TEST(SelectionStore, KeepsNoMoreThanItsLimitOnTheDevice) {
  SelectionStore store(200);
  const at::Tensor selection = at::arange(16, at::kLong);
  SelectionStore::Entry first = store.Keep(selection);
  const SelectionStore::Entry second = store.Keep(selection);
  EXPECT_EQ(store.device_bytes_held(), 128);
  EXPECT_TRUE(first->is_alias_of(selection));
  EXPECT_FALSE(second->is_alias_of(selection));
  EXPECT_TRUE(SelectionStore::Restore(second, at::kCPU).equal(selection));
  first.reset();
  EXPECT_EQ(store.device_bytes_held(), 0);
}

TEST(JobAttention, SelectiveFetchSendsTheUnionAndNoMore) {
  constexpr int kRanks = 3;
  OnRanks(kRanks, at::kCPU, [](const ProcessGroup& job) {
    JobAttentionOptions options = MakeOptions();
    options.sparsity->set_dense_above(1);
    options.sparsity->set_density(0.2);
    options.sparsity->set_group_size(64);
    JobAttention attention(options, job, job);
    for (int step = 1; step <= 2; ++step) TrainOneStep(attention, options, step);
    v1::Layout layout = InitialLayout(v1::LAYOUT_POLICY_ALL_GATHER, {kBlocks, kHeads, kRanks});
    layout.set_version(1);
    for (v1::WorkItem& item : *layout.mutable_blocks(0)->mutable_items()) {
      item.set_key_transfer(v1::KEY_TRANSFER_SELECTED);
    }
    ASSERT_TRUE(attention.SetLayout(layout).ok());

    const Rows rows = MakeRows(options, kGrid, 1, 3);
    const auto controller = ControllerOf(attention, options);
    const TokenRange mine = attention.LocalTokens(kGrid.tokens());
    const auto runs = [](TokenRange range) { return kernels::CeilDiv(range.size(), 64); };
    const int64_t pair_bytes = 2 * options.head_dim * 8;
    int64_t union_rows = 0;
    int64_t other_bytes = 0;
    for (int64_t head = 0; head < kHeads; ++head) {
      const at::Tensor selected = SelectedKeys(*controller, head, rows)[0];
      const auto wanted = [&](TokenRange by, TokenRange from) {
        return selected.narrow(0, by.begin / 64, runs(by))
            .narrow(1, from.begin, from.size())
            .any(0)
            .sum()
            .item<int64_t>();
      };
      for (int peer = 0; peer < kRanks; ++peer) {
        if (peer == job.rank()) continue;
        const TokenRange theirs = attention.TokensOfRank(kGrid.tokens(), peer);
        // K and V in each pass, and the gradients of the peer's.
        union_rows += 2 * wanted(theirs, mine) + wanted(mine, theirs);
        // Low-rank keys, a byte a key of requests, the tail's means and their gradients.
        other_bytes += mine.size() * sparsity::Predictor::kRank * 8 + theirs.size() +
                       (runs(mine) + runs(theirs)) * pair_bytes;
      }
    }

    std::array<int64_t, kBlocks> bytes{};
    for (int block = 0; block < kBlocks; ++block) {
      attention.BeginStep(3 + block);
      BothPasses(attention, block, kGrid, rows);
      bytes[block] = attention.EndStep().bytes_sent;
    }
    const int64_t all_rows =
        kHeads * (2 * (kRanks - 1) * mine.size() + kGrid.tokens() - mine.size());
    EXPECT_EQ(bytes[0], union_rows * pair_bytes + other_bytes);
    EXPECT_EQ(bytes[1], all_rows * pair_bytes);
    EXPECT_GT(union_rows, 0);
    EXPECT_LT(bytes[0], bytes[1]);
  });
}

TEST(JobAttention, DataParallelGroupsLearnWhatOneRankDoes) {
  OnRanks(4, at::kCPU, [](const ProcessGroup& job) {
    JobAttentionOptions options = MakeOptions();
    options.sparsity->set_max_dense_steps(3);  // Step 2 learns without a profile.
    JobAttention together(options, job, job.Split(job.rank() / 2));
    JobAttention alone(options, {}, {});
    for (int step = 1; step <= 5; ++step) {
      together.BeginStep(step);
      alone.BeginStep(step);
      // The second group has fewer clips than the first, and in the last step none.
      for (int clip = 0; clip < (step == 5 ? 1 : 3); ++clip) {
        const TokenGrid grid = clip == 1 ? TokenGrid{5, 6, 7} : kGrid;
        const Rows rows = MakeRows(options, grid, 1, 3 * step + clip);
        for (int block = 0; block < kBlocks; ++block) {
          const Results expected = BothPasses(alone, block, grid, rows);
          if (clip % 2 != job.rank() / 2) continue;
          ExpectPartOf(BothPasses(together, block, grid, rows), together.LocalTokens(grid.tokens()),
                       expected);
        }
      }
      EXPECT_NEAR(together.EndStep().density, alone.EndStep().density, 1e-12);
      ExpectSameState(together, alone);
    }
  });
}

TEST(JobAttention, ResumesOnAnotherRankCountAndMeasuresKeyUnions) {
  OnRanks(2, at::kCPU, [](const ProcessGroup& job) {
    JobAttentionOptions options = MakeOptions();
    options.sparsity->set_max_dense_steps(2);
    JobAttention unbroken(options, {}, {});
    TrainOneStep(unbroken, options, 1);
    JobAttention resumed(options, job, job);
    resumed.LoadState(unbroken.State());
    for (int step = 2; step <= 3; ++step) TrainOneStep(unbroken, options, step);
    TrainOneStep(resumed, options, 2);
    resumed.BeginStep(3);
    for (int block = 0; block < kBlocks; ++block) {
      BothPasses(resumed, block, kGrid, MakeRows(options, kGrid, 1, 3 * kBlocks + block));
    }
    const AttentionReport report = resumed.EndStep();
    ExpectSameState(resumed, unbroken);

    ASSERT_TRUE(report.snapshot);
    const v1::HeadSparsity& sharpest = report.snapshot->blocks(0).heads(kHeads - 1);
    ASSERT_EQ(sharpest.key_unions_size(), 2);
    EXPECT_GE(sharpest.key_unions(0), sharpest.key_unions(1));
    EXPECT_GE(sharpest.key_unions(1), 0.25);
  });
}

TEST(JobAttention, RefusesStaleAndInvalidLayoutsAndWrongShapes) {
  const JobAttentionOptions options = MakeOptions();
  JobAttention attention(options, {}, {});
  std::mt19937 random(options.seed);
  ASSERT_TRUE(attention.SetLayout(RandomLayout(random, 1, 4)).ok());
  EXPECT_THAT(attention.SetLayout(RandomLayout(random, 1, 4)).ToString(), HasSubstr("stale"));
  EXPECT_FALSE(attention.SetLayout(RandomLayout(random, 2, 5)).ok());
  v1::Layout gap = RandomLayout(random, 1, 6);
  gap.mutable_blocks(1)->mutable_items()->RemoveLast();
  EXPECT_FALSE(attention.SetLayout(gap).ok());
  EXPECT_EQ(attention.layout_version(), 4);
  TrainOneStep(attention, options, 1);

  const Rows rows = MakeRows(options, kGrid, 1, 1);
  EXPECT_THROW(attention.Forward(0, rows.query, rows.key, rows.value, {5, 6, 7}), c10::Error);
  EXPECT_THROW(attention.Forward(kBlocks, rows.query, rows.key, rows.value, kGrid), c10::Error);
}

}  // namespace
}  // namespace dsv::trainer
