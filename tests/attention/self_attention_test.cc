#include "attention/self_attention.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <random>

#include "attention/executor.h"
#include "attention/layout/cost_model.h"
#include "kernels/selection.h"
#include "tests/attention/ranks.h"
#include "tests/attention/sparsity/structured_heads.h"

namespace dsv::attention {
namespace {

using sparsity::RelativeError;
using sparsity::Rows;
using sparsity::TokenGrid;

constexpr int kBlocks = 2;
constexpr int kHeads = 3;
constexpr TokenGrid kGrid = {5, 9, 11};
const at::Device kGpu(at::kCUDA, 0);

// Low precision takes the sizes of the Hopper kernels.
SelfAttentionOptions MakeOptions(at::Device device = at::kCPU, bool low_precision = false) {
  const bool exact = device.is_cpu() && !low_precision;
  const sparsity::Settings settings = {{"density", "0.55"},
                                       {"dense_above", "0.4"},
                                       {"group_size", exact ? "32" : "128"},
                                       {"max_dense_steps", "1"},
                                       {"ramp_steps", "1"}};
  return {.blocks = kBlocks,
          .heads = kHeads,
          .head_dim = exact ? 24 : 128,
          .device = device,
          .dtype = exact ? at::kDouble : at::kBFloat16,
          .sparsity = settings,
          .seed = 7,
          .steps = 100,
          .max_tokens = kGrid.tokens(),
          .calibration = Calibration()};
}

Rows MakeRows(const SelfAttentionOptions& options, const TokenGrid& grid, int64_t batch,
              uint64_t seed, int64_t global_tokens = 0) {
  at::Generator generator = at::detail::createCPUGenerator(seed);
  Rows rows = sparsity::StructuredRows(grid, batch, options.heads, options.head_dim, seed);
  for (at::Tensor* tensor : {&rows.query, &rows.key, &rows.value, &rows.output_gradient}) {
    const at::Tensor global = at::randn({batch, global_tokens, options.heads, options.head_dim},
                                        generator, tensor->options());
    *tensor = at::cat({*tensor, global}, 1).to(options.device, options.dtype);
  }
  return rows;
}

Rows Part(const Rows& rows, TokenRange range) {
  const auto part = [&](const at::Tensor& all) { return all.narrow(1, range.begin, range.size()); };
  return {part(rows.query), part(rows.key), part(rows.value), part(rows.output_gradient)};
}

// The output, then the gradients of query, key and value.
using Results = std::array<at::Tensor, 4>;

Results BothPasses(SelfAttention& attention, int64_t block, const Sequence& sequence,
                   const Rows& whole) {
  const Rows rows = Part(whole, attention.LocalTokens(sequence.tokens()));
  const AttentionRecord record =
      attention.Forward(block, rows.query, rows.key, rows.value, sequence);
  const InputGradients gradients =
      attention.Backward(record, rows.query, rows.key, rows.value, rows.output_gradient);
  return {record.output, gradients.query, gradients.key, gradients.value};
}

void ExpectPartOf(const Results& part, TokenRange range, const Results& whole) {
  const double tolerance = part[0].scalar_type() == at::kDouble ? 1e-9 : 2e-2;
  for (size_t i = 0; i < part.size(); ++i) {
    EXPECT_LT(RelativeError(part[i], whole[i].narrow(1, range.begin, range.size())), tolerance)
        << "result " << i;
  }
}

void ExpectSameState(const SelfAttention& actual, const SelfAttention& expected) {
  const auto state = actual.State();
  for (const auto& [name, tensor] : expected.State()) {
    EXPECT_LT(RelativeError(state.at(name), tensor), 1e-9) << name;
  }
}

// Whole heads, heads cut anywhere, and heads cut where the shards are, with either transfer.
layout::Layout RandomLayout(std::mt19937& random, int ranks) {
  layout::Layout blocks(kBlocks);
  for (layout::BlockLayout& block : blocks) {
    const bool by_shards = random() % 4 == 0;
    for (int head = 0; head < kHeads; ++head) {
      std::set<double> ends = {1};
      for (int cut = 1; cut < (by_shards ? ranks : static_cast<int>(random() % 3 + 1) + head % 2);
           ++cut) {
        ends.insert(by_shards ? layout::ShardFraction(cut, ranks) : (random() % 99 + 1) / 100.0);
      }
      double begin = 0;
      int shard = 0;
      for (const double end : ends) {
        const int rank = by_shards ? shard++ : static_cast<int>(random() % ranks);
        block.push_back({head, rank, std::exchange(begin, end), end, random() % 3 != 0});
      }
    }
  }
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
    if (step > 2) together.SetLayout(RandomLayout(random, job.size()));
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

void CheckRandomLayouts(int ranks, at::Device device) {
  OnRanks(ranks, device, [&](const ProcessGroup& job) {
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
void CheckSeveralCells(at::Device device) {
  OnRanks(3, device, [&](const ProcessGroup& job) {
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

TEST(SelfAttention, AClipGetsItsOwnNoiseLevelsBudgetInAnyBatch) {
  SelfAttentionOptions options = MakeOptions();
  options.sparsity = {{"tolerance", "0.3"}, {"max_dense_steps", "1"}, {"ramp_steps", "0"}};
  SelfAttention attention(options, {}, {});
  const Rows rows = MakeRows(options, kGrid, 2, 1);
  rows.query[1].mul_(0.3);
  const Sequence sequence = {.grid = kGrid, .noise_levels = {0.1, 0.9}};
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
                            {.grid = kGrid, .noise_levels = {sequence.noise_levels[clip]}}, alone),
                 {0, kGrid.tokens()},
                 {one(together[0]), one(together[1]), one(together[2]), one(together[3])});
  }
}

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

void TrainOneStep(SelfAttention& attention, const SelfAttentionOptions& options, int step) {
  attention.BeginStep(step);
  for (int block = 0; block < kBlocks; ++block) {
    BothPasses(attention, block, {kGrid}, MakeRows(options, kGrid, 1, step * kBlocks + block));
  }
  attention.EndStep();
}

// bool [batch, places, keys]: what the query at each place selects, and the order of the queries.
std::pair<at::Tensor, at::Tensor> SelectedKeys(const sparsity::Controller& controller, int64_t head,
                                               const Rows& rows) {
  const sparsity::HeadSet one = {0, {head}};
  const auto of_head = [&](const at::Tensor& all) {
    return all.narrow(1, 0, kGrid.tokens()).narrow(2, head, 1).transpose(1, 2);
  };
  const kernels::SparsePattern pattern = controller.Select(
      one, {of_head(rows.query)}, controller.scorer().KeyFeatures(one, of_head(rows.key)), kGrid,
      controller.KeyCounts(0, kGrid.tokens()));
  const at::Tensor by_group =
      kernels::UnpackSelection(pattern.selection, kGrid.tokens()).squeeze(1);
  return {by_group.repeat_interleave(controller.group_size(), 1).narrow(1, 0, kGrid.tokens()),
          pattern.query_order};
}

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

void CheckChunksAndOffloading(at::Device device) {
  OnRanks(2, device, [&](const ProcessGroup& job) {
    SelfAttentionOptions options = MakeOptions(device);
    (*options.sparsity)["dense_above"] = "1";
    SelfAttention alone(options, {}, {});
    TrainOneStep(alone, options, 1);
    const sparsity::Controller* controller = alone.controller();
    layout::BlockLayout items = layout::AllGatherLayout(kHeads, 2);
    for (layout::WorkItem& item : items) item.selective = item.rank == 0;
    const Schedule schedule = MakeSchedule(items, controller->KeyCounts(0, kGrid.tokens()),
                                           {.ranks = 2,
                                            .tokens = kGrid.tokens(),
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
                   ExchangePlans(network, kHeads, /*tail=*/true).For(schedule, 2), inputs,
                   /*kept_row_bytes=*/0);
    const InputGradients of = RunBackward(network, runner, record, inputs, rows.output_gradient);
    ExpectPartOf({record.output, of.query, of.key, of.value}, schedule.shards[job.rank()],
                 BothPasses(alone, 0, {kGrid}, whole));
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

TEST(SelfAttention, SelectiveFetchSendsTheUnionAndNoMore) {
  constexpr int kRanks = 3;
  OnRanks(kRanks, at::kCPU, [](const ProcessGroup& job) {
    SelfAttentionOptions options = MakeOptions();
    (*options.sparsity)["dense_above"] = "1";
    (*options.sparsity)["density"] = "0.2";
    (*options.sparsity)["grouping"] = "position";
    (*options.sparsity)["group_size"] = "64";
    SelfAttention attention(options, job, job);
    for (int step = 1; step <= 2; ++step) TrainOneStep(attention, options, step);
    layout::Layout blocks(kBlocks, layout::AllGatherLayout(kHeads, kRanks));
    for (layout::WorkItem& item : blocks[0]) item.selective = true;
    attention.SetLayout(blocks);

    const Rows rows = MakeRows(options, kGrid, 1, 3);
    const sparsity::Controller* controller = attention.controller();
    const TokenRange mine = attention.LocalTokens(kGrid.tokens());
    const auto runs = [](TokenRange range) { return kernels::CeilDiv(range.size(), 64); };
    const int64_t pair_bytes = 2 * options.head_dim * 8;
    int64_t union_rows = 0;
    int64_t other_bytes = 0;
    for (int64_t head = 0; head < kHeads; ++head) {
      const at::Tensor selected = SelectedKeys(*controller, head, rows).first[0];
      const auto wanted = [&](TokenRange by, TokenRange from) {
        return selected.narrow(0, by.begin, by.size())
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
        // Low-rank keys, two bytes a key of requests, the tail's means and their gradients.
        other_bytes += mine.size() * sparsity::Predictor::kRank * 8 + 2 * theirs.size() +
                       (runs(mine) + runs(theirs)) * pair_bytes;
      }
    }

    std::array<int64_t, kBlocks> bytes{};
    for (int block = 0; block < kBlocks; ++block) {
      attention.BeginStep(3 + block);
      BothPasses(attention, block, {kGrid}, rows);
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

// Each node has some rows of every head, over several ranks and rounds, and selects among them.
TEST(SelfAttention, ARowCrossesBetweenNodesOnceInAPass) {
  OnRanks(4, at::kCPU, [](const ProcessGroup& job) {
    SelfAttentionOptions options = MakeOptions();
    (*options.sparsity)["dense_above"] = "1";
    (*options.sparsity)["density"] = "0.2";
    (*options.sparsity)["grouping"] = "position";
    (*options.sparsity)["group_size"] = "64";
    options.nodes = {0, 0, 1, 1};
    const Rows rows = MakeRows(options, kGrid, 1, 3);
    const int64_t row_bytes = options.head_dim * 8;
    for (const bool keeps_rows : {false, true}) {
      options.kept_row_bytes = keeps_rows ? 1 << 30 : 0;
      SelfAttention attention(options, job, job);
      for (int step = 1; step <= 2; ++step) TrainOneStep(attention, options, step);
      const int64_t middle = attention.TokensOfRank(kGrid.tokens(), 2).begin;
      const std::array<TokenRange, 2> halves = {{{0, middle}, {middle, kGrid.tokens()}}};
      int step = 2;
      const auto between_nodes = [&](const layout::BlockLayout& items) {
        attention.SetLayout(layout::Layout(kBlocks, items));
        attention.BeginStep(++step);
        BothPasses(attention, 0, {kGrid}, rows);
        const at::Tensor bytes = at::tensor({attention.EndStep().bytes_between_nodes});
        job.SumOnHost(bytes, at::kCPU);
        return bytes.item<int64_t>();
      };
      // K and V, and their gradients; K and V again unless they are kept. Queries have as many.
      const int64_t tensors = keeps_rows ? 4 : 6;
      const int64_t every_key = kHeads * kGrid.tokens() * tensors * row_bytes;

      layout::BlockLayout items = layout::AllGatherLayout(kHeads, 4);
      EXPECT_EQ(between_nodes(items), every_key);

      // Head 1 is in rank 0's second round and rank 1's first.
      EXPECT_EQ(between_nodes({{0, 0}, {1, 0, 0, 0.3}, {1, 1, 0.3, 1}, {2, 3}}),
                2 * tensors * row_bytes * (2 * halves[1].size() + halves[0].size()));

      int64_t selected_rows = 0;
      for (int64_t head = 0; head < kHeads; ++head) {
        const at::Tensor selected = SelectedKeys(*attention.controller(), head, rows).first[0];
        for (const int node : {0, 1}) {
          selected_rows += selected.slice(0, halves[node].begin, halves[node].end)
                               .slice(1, halves[1 - node].begin, halves[1 - node].end)
                               .any(0)
                               .sum()
                               .item<int64_t>();
        }
      }
      // Each key's features and request, and the tail's means with their gradients.
      const int64_t other_bytes = kHeads * (kGrid.tokens() * (sparsity::Predictor::kRank * 8 + 2) +
                                            kernels::CeilDiv(kGrid.tokens(), 64) * 4 * row_bytes);
      for (layout::WorkItem& item : items) item.selective = true;
      EXPECT_EQ(between_nodes(items), selected_rows * tensors * row_bytes + other_bytes);
      EXPECT_LT(selected_rows, kHeads * kGrid.tokens());
    }
  });
}

// Keys that all are fetched, so that the model's counts are exact.
TEST(SelfAttention, SendsTheBytesThatTheCostModelCounts) {
  constexpr int kRanks = 5;
  OnRanks(kRanks, at::kCPU, [](const ProcessGroup& job) {
    constexpr TokenGrid kWholeGroups = {5, 8, 8};
    std::mt19937 random(kRanks);  // NOLINT(bugprone-random-generator-seed): ranks must agree.
    SelfAttentionOptions options = MakeOptions();
    options.sparsity.reset();
    const Rows rows = MakeRows(options, kWholeGroups, 1, 1);
    for (int trial = 0; trial < 12; ++trial) {
      layout::Topology topology = {.links = layout::kCpuLinks};
      options.nodes.clear();
      for (int rank = 0; rank < kRanks; ++rank) {
        options.nodes.push_back(trial == 0 ? rank : static_cast<int>(random() % (1 + trial % 3)));
        topology.ranks.push_back({.node = options.nodes.back()});
      }
      options.kept_row_bytes = static_cast<int64_t>(random() % 600'000);
      layout::BlockLayout items;
      for (int head = 0; head < kHeads; ++head) {
        const int rank = static_cast<int>(random() % kRanks);
        const double cut = (random() % 11) / 10.0;
        items.push_back({head, rank, 0, cut});
        items.push_back({head, (rank + 1 + trial % 4) % kRanks, cut, 1});
      }
      SelfAttention attention(options, job, job);
      attention.SetLayout(layout::Layout(kBlocks, items));
      attention.BeginStep(1);
      BothPasses(attention, 0, {kWholeGroups}, rows);
      const StepReport report = attention.EndStep();
      const at::Tensor bytes = at::tensor({report.bytes_sent, report.bytes_between_nodes});
      job.SumOnHost(bytes, at::kCPU);

      const layout::BlockCost cost =
          layout::CostModel({.tokens = kWholeGroups.tokens(),
                             .group_size = layout::kDenseGroupSize,
                             .head_dim = static_cast<int>(options.head_dim),
                             .element_bytes = 8,
                             .kept_row_bytes = static_cast<double>(*options.kept_row_bytes)},
                            topology)
              .Price(layout::DenseBlock(kHeads), items);
      EXPECT_NEAR(bytes[0].item<double>(), cost.bytes_sent, 0.01) << "trial " << trial;
      EXPECT_NEAR(bytes[1].item<double>(), cost.bytes_between_nodes, 0.01) << "trial " << trial;
    }
  });
}

TEST(SelfAttention, MeasuresOnlyTheLinksThatItHas) {
  OnRanks(3, at::kCPU, [](const ProcessGroup& job) {
    SelfAttentionOptions options = MakeOptions();
    options.measures_links = true;
    for (const int nodes : {1, 2, 3}) {
      options.nodes = {0, 1 % nodes, 2 % nodes};
      const layout::Links links = SelfAttention(options, job, job).links();
      EXPECT_EQ(links.intra_node_bytes_per_second > 0, nodes < 3);
      EXPECT_EQ(links.inter_node_bytes_per_second > 0, nodes > 1);
      EXPECT_GT(links.latency_seconds, 0);
    }
  });
}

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
  const layout::Layout valid = RandomLayout(random, 1);
  attention.SetLayout(valid);
  EXPECT_THROW(attention.SetLayout(layout::Layout(kBlocks, layout::UlyssesLayout(kHeads, 2))),
               c10::Error);
  layout::Layout gap = valid;
  gap[1].pop_back();
  EXPECT_THROW(attention.SetLayout(gap), c10::Error);
  EXPECT_EQ(attention.layout(), valid);
  TrainOneStep(attention, options, 1);

  const Rows rows = MakeRows(options, kGrid, 1, 1);
  EXPECT_THROW(attention.Forward(0, rows.query, rows.key, rows.value, {{5, 6, 7}}), c10::Error);
  EXPECT_THROW(attention.Forward(kBlocks, rows.query, rows.key, rows.value, {kGrid}), c10::Error);
}

}  // namespace
}  // namespace dsv::attention
