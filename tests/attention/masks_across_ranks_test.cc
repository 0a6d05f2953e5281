// Causal and packed sequences, and grouped-query heads, on several ranks.

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "attention/layout/cost_model.h"
#include "attention/layout/defaults.h"
#include "attention/sparsity/controller.h"
#include "kernels/selection.h"
#include "tests/attention/layout/random_mask.h"
#include "tests/attention/passes.h"
#include "tests/attention/ranks.h"

namespace dsv::attention {
namespace {

constexpr int kQueryHeads = 4;

SelfAttentionOptions OneBlock(at::Device device = at::kCPU) {
  SelfAttentionOptions options = MakeOptions(device);
  options.blocks = 1;
  options.heads = kQueryHeads;
  return options;
}

Rows RowsFor(const SelfAttentionOptions& options, const Sequence& sequence, int64_t batch,
             int64_t heads_per_key, uint64_t seed) {
  Rows rows =
      MakeRows(options, {.frames = sequence.video.tokens()}, batch, seed, sequence.global_tokens);
  for (at::Tensor* shared : {&rows.key, &rows.value}) {
    *shared = shared->slice(2, 0, options.heads, heads_per_key).contiguous();
  }
  return rows;
}

// Returns bool [queries, keys].
at::Tensor Visible(const Sequence& sequence) {
  const at::Tensor visible = at::zeros({sequence.tokens(), sequence.tokens()}, at::kBool);
  visible.slice(1, sequence.video.tokens()).fill_(true);
  for (const mask::Segment& segment : sequence.video.segments()) {
    for (const TokenRange& keys : segment.visible) {
      visible.slice(0, segment.tokens.begin, segment.tokens.end)
          .slice(1, keys.begin, keys.end)
          .fill_(true);
    }
  }
  return visible;
}

// Returns bool [batch, heads, queries, keys]: the visible keys, less those that a sparse head does
// not select. Groups must be by position.
at::Tensor Attended(const sparsity::Controller& controller, const Sequence& sequence,
                    const Rows& rows) {
  const mask::Mask& video = sequence.video;
  const at::Tensor attended = Visible(sequence).repeat({rows.query.size(0), kQueryHeads, 1, 1});
  const std::vector<int64_t> counts = controller.SegmentKeyCounts(0, video, {}, /*trial=*/false);
  const layout::QueryGroups groups(video, 0, controller.group_size());
  for (int64_t head = 0; head < kQueryHeads; ++head) {
    if (counts[head] == sparsity::kDenseHead) continue;
    const auto of_head = [&](const at::Tensor& all) {
      return all.slice(1, 0, video.tokens())
          .narrow(2, head * all.size(2) / kQueryHeads, 1)
          .transpose(1, 2);
    };
    const sparsity::HeadSet one = {0, {head}};
    const at::Tensor features = controller.scorer().KeyFeatures(one, of_head(rows.key));
    const at::Tensor selected = kernels::UnpackSelection(
        controller.Select(one, {of_head(rows.query)}, features, video, counts).selection,
        video.tokens());
    for (int64_t group = 0; group < groups.count(); ++group) {
      const TokenRange queries = groups.Tokens({group, group + 1});
      attended.narrow(1, head, 1)
          .slice(2, queries.begin, queries.end)
          .slice(3, 0, video.tokens())
          .logical_and_(selected.narrow(2, group, 1));
    }
  }
  return attended;
}

Sequence RandomSequence(std::mt19937& random, int64_t longest_side) {
  return {layout::RandomMask(random, longest_side), static_cast<int64_t>(random() % 2 * 37)};
}

// Trains through both stages with a new mask, layout and number of key heads in each step, beside a
// copy on one rank. Returns the number of steps that had both dense and sparse heads.
int CompareWithOneRank(const ProcessGroup& job, SelfAttentionOptions options, int steps,
                       std::mt19937& random) {
  const bool exact = options.dtype == at::kDouble;
  SelfAttention alone(options, {}, {});
  for (int rank = 0; rank < job.size(); ++rank) options.nodes.push_back(random() % 2);
  options.kept_row_bytes = random() % 2 == 0 ? 0 : 1 << 30;
  SelfAttention together(options, job, job);
  const sparsity::Controller& controller = *together.controller();
  int sparse_steps = 0;
  int mixed_steps = 0;
  for (int step = 1; step <= steps; ++step) {
    SCOPED_TRACE(testing::Message() << "step " << step);
    // Rounding in bf16 would let the two copies' predictors drift apart.
    if (!exact) alone.LoadState(together.State());
    together.SetLayout({RandomLayout(random, kQueryHeads, job.size())});
    together.BeginStep(step);
    alone.BeginStep(step);
    const Sequence sequence = RandomSequence(random, exact ? 10 : 24);
    const int64_t heads_per_key = step % 2 == 0 ? 1 : 2 << random() % 2;
    const Rows rows = RowsFor(options, sequence, 1 + step % 3 / 2, heads_per_key, random());
    const Results results = BothPasses(together, 0, sequence, rows);
    const TokenRange own = together.LocalTokens(sequence.tokens());
    ExpectPartOf(results, own, BothPasses(alone, 0, sequence, rows));
    // The tail is no part of masked attention.
    if (exact && (!controller.sparse() || !controller.options().tail)) {
      ExpectPartOf(results, own, MaskedPasses(rows, Attended(controller, sequence, rows)));
    }
    const std::vector<int64_t> counts = controller.SegmentKeyCounts(0, sequence.video, {}, false);
    const auto dense = std::ranges::count(counts, sparsity::kDenseHead);
    sparse_steps += dense < std::ssize(counts);
    mixed_steps += dense < std::ssize(counts) && dense > 0;
    EXPECT_EQ(together.EndStep().density, alone.EndStep().density);
    if (exact) ExpectSameState(together, alone);
  }
  EXPECT_GT(sparse_steps, 0);
  return mixed_steps;
}

void CheckRandomMasks(int ranks, at::Device kind) {
  OnRanks(ranks, kind, [&](const ProcessGroup& job) {
    std::mt19937 random(ranks);
    SelfAttentionOptions options = OneBlock(OwnDevice(kind));
    EXPECT_GT(CompareWithOneRank(job, options, 10, random), 0);
    (*options.sparsity)["dense_above"] = "1";
    (*options.sparsity)["density"] = "0.4";
    (*options.sparsity)["grouping"] = "position";
    CompareWithOneRank(job, options, 6, random);
    (*options.sparsity)["tail"] = "false";
    CompareWithOneRank(job, options, 6, random);
  });
}

class RandomMasks : public testing::TestWithParam<int> {};
TEST_P(RandomMasks, EqualMaskedAttentionAndOneRank) { CheckRandomMasks(GetParam(), at::kCPU); }
INSTANTIATE_TEST_SUITE_P(Gloo, RandomMasks, testing::Values(2, 3, 4));

TEST(RandomMasksOnGpu, EqualOneRank) { CheckRandomMasks(2, at::Device(at::kCUDA, 0)); }

// The second clip has two cells. Shards and parts end inside both, so the tail's means are shared.
TEST(Masks, ASegmentOfSeveralCellsEqualsOneRank) {
  OnRanks(3, at::kCPU, [](const ProcessGroup& job) {
    const std::vector<TokenGrid> clips = {{1, 7, 99}, {1, 90, 99}};
    const Sequence sequence = {{clips, {}}};
    SelfAttentionOptions options = OneBlock();
    options.heads = 1;
    options.max_tokens = sequence.tokens();
    options.sparsity = {{"density", "0.05"},
                        {"dense_above", "1"},
                        {"group_size", "256"},
                        {"max_dense_steps", "0"},
                        {"ramp_steps", "0"}};
    SelfAttention alone(options, {}, {});
    ASSERT_NE(alone.controller()->SegmentKeyCounts(0, sequence.video, {}, false)[0],
              sparsity::kDenseHead);
    options.nodes = {0, 0, 1};
    SelfAttention together(options, job, job);
    together.SetLayout({{{0, 2, 0, 0.003, true},
                         {0, 1, 0.003, 0.4, true},
                         {0, 0, 0.4, 0.97, true},
                         {0, 2, 0.97, 1, true}}});
    const Rows rows = RowsFor(options, sequence, 1, 1, 1);
    ExpectPartOf(BothPasses(together, 0, sequence, rows), together.LocalTokens(sequence.tokens()),
                 BothPasses(alone, 0, sequence, rows));
  });
}

// Returns the rows of all heads that `rank` needs from other ranks: its queries, and once for each
// key head the keys that those see.
int64_t RowsToFetch(const SelfAttention& attention, int rank, const Sequence& sequence,
                    int64_t heads_per_key) {
  const layout::QueryGroups groups(sequence.video, sequence.global_tokens, layout::kDenseGroupSize);
  const at::Tensor visible = Visible(sequence);
  const at::Tensor needed = at::zeros({2, kQueryHeads, sequence.tokens()}, at::kBool);
  for (const layout::WorkItem& item : attention.layout()[0]) {
    if (item.rank != rank) continue;
    const TokenRange queries = groups.Tokens(groups.Of(item));
    needed[0][item.head].slice(0, queries.begin, queries.end).fill_(true);
    needed[1][item.head / heads_per_key].logical_or_(
        visible.slice(0, queries.begin, queries.end).any(0));
  }
  const TokenRange own = attention.TokensOfRank(sequence.tokens(), rank);
  needed.slice(2, own.begin, own.end).fill_(false);
  return needed.sum().item<int64_t>();
}

TEST(MaskedTraffic, DenseHeadsFetchEachVisibleKeyOnceAsTheCostModelCounts) {
  constexpr int kRanks = 4;
  OnRanks(kRanks, at::kCPU, [](const ProcessGroup& job) {
    std::mt19937 random(kRanks);  // NOLINT(bugprone-random-generator-seed): ranks must agree.
    SelfAttentionOptions options = OneBlock();
    options.sparsity.reset();
    for (int trial = 0; trial < 12; ++trial) {
      SCOPED_TRACE(testing::Message() << "trial " << trial);
      const bool one_node = trial % 2 == 0;
      const bool keeps_rows = trial % 4 < 2;
      options.nodes = {0, 0, one_node ? 0 : 1, one_node ? 0 : 1};
      options.kept_row_bytes = keeps_rows ? 1 << 30 : 0;
      SelfAttention attention(options, job, job);
      attention.SetLayout({RandomLayout(random, kQueryHeads, kRanks)});
      const Sequence sequence = RandomSequence(random, 8);
      const int64_t heads_per_key = 1 << trial % 3;
      attention.BeginStep(1);
      BothPasses(attention, 0, sequence, RowsFor(options, sequence, 1, heads_per_key, 1));
      const StepReport report = attention.EndStep();
      const at::Tensor bytes = at::tensor({report.bytes_sent, report.bytes_between_nodes});
      job.SumOnHost(bytes, at::kCPU);

      layout::Topology topology = {.links = layout::kCpuLinks};
      int64_t rows = 0;
      for (int rank = 0; rank < kRanks; ++rank) {
        topology.ranks.push_back({.node = options.nodes[rank]});
        rows += RowsToFetch(attention, rank, sequence, heads_per_key);
      }
      if (one_node) {
        EXPECT_EQ(bytes[0].item<int64_t>(), rows * (keeps_rows ? 4 : 6) * options.head_dim * 8);
      }
      const layout::BlockCost cost =
          layout::CostModel({attention.Shape()}, topology)
              .Predict(layout::DenseBlock(kQueryHeads), attention.layout()[0]);
      EXPECT_NEAR(bytes[0].item<double>(), cost.bytes_sent, 0.01);
      EXPECT_NEAR(bytes[1].item<double>(), cost.bytes_between_nodes, 0.01);
    }
  });
}

// Each of two ranks owns one segment and computes its queries.
TEST(MaskedTraffic, SparseHeadsSendNothingOfASegmentThatIsNotSeen) {
  OnRanks(2, at::kCPU, [](const ProcessGroup& job) {
    SelfAttentionOptions options = OneBlock();
    (*options.sparsity)["dense_above"] = "1";
    (*options.sparsity)["density"] = "0.3";
    SelfAttention attention(options, job, job);
    int step = 0;
    const auto forward_bytes = [&](const Sequence& sequence, double cut, bool selective) {
      layout::BlockLayout items;
      for (int head = 0; head < kQueryHeads; ++head) {
        items.insert(items.end(), {{head, 0, 0, cut, selective}, {head, 1, cut, 1, selective}});
      }
      attention.SetLayout({items});
      const Rows rows = Part(RowsFor(options, sequence, 1, 1, 1), attention.LocalTokens(512));
      attention.BeginStep(++step);
      attention.Forward(0, rows.query, rows.key, rows.value, sequence, {.observed = step <= 2});
      return attention.EndStep().bytes_sent;
    };
    const std::vector<TokenGrid> two_clips(2, {1, 16, 16});
    const std::vector<TokenGrid> one_clip = {{2, 16, 16}};
    const Sequence packed = {{two_clips, {}}};
    const Sequence causal = {{one_clip, {.chunk_frames = {1}}}};
    for (const Sequence& sequence : {packed, causal}) forward_bytes(sequence, 0.5, false);
    for (const Sequence& sequence : {packed, causal}) {
      const auto counts = attention.controller()->SegmentKeyCounts(0, sequence.video, {}, false);
      ASSERT_EQ(std::ranges::count(counts, sparsity::kDenseHead), 0);
    }

    EXPECT_EQ(forward_bytes(packed, 0.5, false), 0);
    EXPECT_EQ(forward_bytes(packed, 0.5, true), 0);
    const int64_t keys = kQueryHeads * 256;
    EXPECT_EQ(forward_bytes(causal, 1.0 / 3, false),
              job.rank() == 0 ? keys * 2 * options.head_dim * 8 : 0);
    // The later rank sends only its requests, which take two bytes for each key.
    const int64_t selective_bytes = forward_bytes(causal, 1.0 / 3, true);
    EXPECT_EQ(selective_bytes == 2 * keys, job.rank() == 1) << selective_bytes;
  });
}

TEST(Masks, TheLibraryBalancesTheVisibleWorkByItself) {
  OnRanks(2, at::kCPU, [](const ProcessGroup& job) {
    SelfAttentionOptions options = OneBlock();
    options.heads = 1;
    options.rebalances = true;
    options.calibration->costs = {.dense_seconds_per_pair = 1e-4, .sparse_seconds_per_pair = 1e-4};
    SelfAttention attention(options, job, job);
    const std::vector<TokenGrid> clip = {{8, 8, 12}};
    const Sequence sequence = {{clip, {.chunk_frames = {1}}}};
    attention.BeginStep(1);
    BothPasses(attention, 0, sequence, RowsFor(options, sequence, 1, 1, 1));
    ASSERT_TRUE(attention.EndStep().rebalanced);

    ASSERT_EQ(attention.Shape().video_mask, sequence.video);
    const layout::QueryGroups groups = attention.Shape().Groups();
    ASSERT_EQ(attention.layout()[0].size(), 2U);
    for (const layout::WorkItem& item : attention.layout()[0]) {
      const double pairs = sequence.video.Pairs(groups.Tokens(groups.Of(item)));
      EXPECT_NEAR(pairs / sequence.video.Pairs(), 0.5, 0.03);
    }
  });
}

}  // namespace
}  // namespace dsv::attention
