// The bytes that attention sends, counted on real ranks.

#include <gtest/gtest.h>

#include <random>

#include "attention/layout/cost_model.h"
#include "attention/layout/defaults.h"
#include "attention/sparsity/selecting/predictor.h"
#include "tests/attention/passes.h"
#include "tests/attention/ranks.h"

namespace dsv::attention {
namespace {

// Returns bool [queries, keys]: the selected keys, and the sample that gives the tail's slope.
at::Tensor NeededKeys(const sparsity::Controller& controller, int64_t head, const Rows& rows) {
  const at::Tensor needed = SelectedKeys(controller, head, rows).first[0].clone();
  needed.slice(1, 0, {}, kernels::SlopeStride(kGrid.tokens(), kGrid.tokens())).fill_(true);
  return needed;
}

TEST(Traffic, SelectiveFetchSendsTheUnionAndNoMore) {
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
      const at::Tensor selected = NeededKeys(*controller, head, rows);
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
TEST(Traffic, ARowCrossesBetweenNodesOnceInAPass) {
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
        const at::Tensor selected = NeededKeys(*attention.controller(), head, rows);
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
TEST(Traffic, SendsTheBytesThatTheCostModelCounts) {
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

      layout::AttentionShape shape = attention.Shape();
      shape.tokens = kWholeGroups.tokens();
      const layout::BlockCost cost =
          layout::CostModel({shape}, topology).Predict(layout::DenseBlock(kHeads), items);
      EXPECT_NEAR(bytes[0].item<double>(), cost.bytes_sent, 0.01) << "trial " << trial;
      EXPECT_NEAR(bytes[1].item<double>(), cost.bytes_between_nodes, 0.01) << "trial " << trial;
    }
  });
}

TEST(Traffic, MeasuresOnlyTheLinksThatItHas) {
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

}  // namespace
}  // namespace dsv::attention
