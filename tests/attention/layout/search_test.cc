#include "attention/layout/search/search.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <random>
#include <set>

#include "attention/layout/proposal.h"
#include "attention/layout/search/hybrid_search.h"
#include "attention/layout/search/owner_cut.h"
#include "tests/attention/layout/random_mask.h"

namespace dsv::layout {
namespace {

using ::testing::DoubleNear;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

// Close to an H100's, for heads of 128.
constexpr Costs kGpuCosts = {.dense_seconds_per_pair = 3.225e-12,
                             .sparse_seconds_per_pair = 3.469e-12,
                             .selection_seconds_per_pair = 3.26e-14,
                             .sparse_seconds_per_query = 1.297e-9,
                             .sparse_seconds_per_key = 4.959e-9};

// Every head sparse, at these densities.
BlockLoad SparseBlock(const std::vector<double>& densities) {
  BlockLoad block;
  for (const double density : densities) block.push_back({.density = density});
  return block;
}

Topology Nodes(int ranks, int ranks_per_node, const Links& links) {
  Topology topology = {.links = links};
  for (int rank = 0; rank < ranks; ++rank)
    topology.ranks.push_back({.node = rank / ranks_per_node});
  return topology;
}

// A whole dense head computes for 1 s, and moves 6,000 bytes of keys and as many of queries.
Workload RoundWorkload() {
  Workload workload = {{.head_dim = 1, .element_bytes = 1, .tokens = 1000, .group_size = 10}};
  workload.costs.dense_seconds_per_pair = 1e-6;
  workload.costs.sparse_seconds_per_pair = 2e-6;
  workload.costs.selection_seconds_per_pair = 1e-8;
  workload.costs.sparse_seconds_per_query = 1e-5;
  return workload;
}

CostModel H100s(int64_t tokens, Topology topology, const Costs& costs = kGpuCosts) {
  return {{{.head_dim = 128,
            .element_bytes = 2,
            .tokens = tokens,
            .group_size = 256,
            .selection_channels = 16},
           costs},
          std::move(topology)};
}

Topology GpuNodes(int ranks, int per_node = 8) { return Nodes(ranks, per_node, kGpuLinks); }

struct Case {
  CostModel model;
  BlockLoad block;
};

// From compute-bound to bound by the links, with dense heads, slow ranks and uneven nodes.
Case RandomCase(std::mt19937& random, int max_heads, int max_ranks, bool masked = false) {
  const auto integer = [&](int min, int max) {
    return std::uniform_int_distribution(min, max)(random);
  };
  const auto real = [&](double min, double max) {
    return std::uniform_real_distribution(min, max)(random);
  };
  Workload workload = RoundWorkload();
  workload.shape.tokens = integer(1, 1500);
  if (masked) {
    workload.shape.SetMask(RandomMask(random, /*longest_side=*/12));
    workload.shape.global_tokens = integer(0, 1) * integer(1, 50);
    workload.shape.heads_per_key = integer(1, 2);
    workload.shape.may_fetch_selectively = workload.shape.heads_per_key == 1;
    workload.shape.groups_by_content = integer(0, 1) == 0;
  }
  workload.costs.sparse_seconds_per_key = real(0, 2e-5);
  const double speed = std::pow(10, real(3, 7));
  Topology topology =
      Nodes(integer(1, max_ranks), integer(1, 4), {speed * real(1, 20), speed, real(0, 1e-3)});
  for (Rank& rank : topology.ranks) rank.slowdown = integer(0, 4) == 0 ? real(1, 3) : 1;
  BlockLoad block;
  for (int heads = integer(1, max_heads); heads > 0; --heads) {
    HeadLoad& head = block.emplace_back();
    head.dense = integer(0, 5) == 0;
    head.density = head.dense ? 1 : real(0.01, 0.4);
    double share = 1;
    for (int i = integer(0, 4); i > 0; --i) head.key_unions.push_back(share *= real(0.55, 1));
  }
  return {CostModel(workload, topology), block};
}

TEST(CostModelTest, PricesComputeByHeadShareAndSlowdown) {
  Topology topology = Nodes(2, 2, {6000, 600, 0});
  topology.ranks[1].slowdown = 2;
  BlockLoad block = DenseBlock(1);
  block.push_back({.density = 0.1});
  const BlockCost cost = CostModel(RoundWorkload(), topology)
                             .Predict(block, {{0, 0, 0, 0.75}, {0, 1, 0.75, 1}, {1, 1}});
  EXPECT_THAT(cost.rank_seconds,
              ElementsAre(DoubleNear(0.75, 1e-12), DoubleNear(2 * (0.25 + 0.22), 1e-12)));
  EXPECT_NEAR(cost.imbalance(), 0.94 / 0.845, 1e-12);
}

TEST(CostModelTest, ChargesTheLastPartOfASparseHeadForItsGlobalQueries) {
  Workload workload = RoundWorkload();
  workload.shape.global_tokens = 200;
  const CostModel model(workload, Nodes(2, 2, {6000, 600, 0}));
  EXPECT_NEAR(model.HeadSeconds({.dense = true}), 1200 * 1200 * 1e-6, 1e-12);

  // A video query attends to 100 selected keys and the 200 global ones, and a global query to all.
  const double video = 1000 * (300 * 2e-6 + 1000 * 1e-8 + 1e-5);
  const double global = 200 * 1200 * 1e-6;
  const BlockLoad block = {{.density = 0.1, .key_unions = {0.55, 0.3}}};
  const BlockLayout halves = AllGatherLayout(1, 2);
  EXPECT_THAT(model.Predict(block, halves).rank_seconds,
              ElementsAre(DoubleNear(0.6 * video, 1e-12), DoubleNear(0.4 * video + global, 1e-12)));

  BlockLayout selective = halves;
  ASSERT_TRUE(model.FetchSelectively(block, selective));
  EXPECT_TRUE(selective[0].selective);
  EXPECT_FALSE(selective[1].selective) << "global queries need every key";

  const CostModel fast_links(workload, Nodes(2, 2, {1e18, 1e18, 0}));
  EXPECT_GT(fast_links.Predict(block, halves).imbalance(), 1.13);
  EXPECT_LT(BestLayout(fast_links, block).cost.imbalance(), 1.01);
}

TEST(CostModelTest, ChargesEveryPartOfASparseHeadForItsKeys) {
  Workload workload = RoundWorkload();
  workload.costs.sparse_seconds_per_key = 1e-5;
  const CostModel model(workload, Nodes(3, 3, {6000, 600, 0}));
  const BlockCost cost =
      model.Predict(SparseBlock({0.1, 0.1}), {{0, 0, 0, 0.9}, {0, 1, 0.9, 1}, {1, 2}});
  EXPECT_THAT(cost.rank_seconds,
              ElementsAre(DoubleNear(0.01 + 0.9 * 0.21, 1e-12),
                          DoubleNear(0.01 + 0.1 * 0.21, 1e-12), DoubleNear(0.22, 1e-12)));
}

TEST(CostModelTest, PricesEachHopAtItsOwnSpeed) {
  // Each of four ranks takes one head. Half of its 12 tensors cross to its node, and it relays half
  // of them itself. Queries and keys make seven transfers, of two hops each.
  const CostModel model(RoundWorkload(), Nodes(4, 2, {6000, 600, 0.25}));
  const BlockCost cost = model.Predict(DenseBlock(4), UlyssesLayout(4, 4));
  EXPECT_NEAR(cost.link_seconds, 6000.0 / 600 + 6000.0 / 6000 + 14 * 0.25, 1e-9);
  EXPECT_NEAR(cost.communication_seconds, cost.link_seconds, 1e-9) << "one round hides nothing";
  EXPECT_NEAR(cost.bytes_between_nodes, 4 * 6000, 1e-6);
  EXPECT_NEAR(cost.bytes_sent, 2 * 4 * 6000, 1e-6);
}

TEST(CostModelTest, CountsWhatAnIdleRankServes) {
  // Rank 2 is alone on its node. The two others each fetch a head, and it serves both.
  Workload workload = RoundWorkload();
  workload.shape.tokens = 900;
  const CostModel model(workload, Nodes(3, 2, {1e18, 5400, 0}));
  EXPECT_NEAR(model.Predict(DenseBlock(2), {{0, 0}, {1, 1}}).communication_seconds, 4.0 / 3, 1e-9);
}

TEST(CostModelTest, KeepsRowsOnlyIfTheFullestRankHasRoom) {
  const auto bytes_sent = [](double room) {
    Workload workload = RoundWorkload();
    workload.shape.kept_row_bytes = room;
    return CostModel(workload, Nodes(2, 2, {6000, 600, 0}))
        .Predict(DenseBlock(3), UlyssesLayout(3, 2))
        .bytes_sent;
  };
  EXPECT_NEAR(bytes_sent(7999), 3 * 12 * 500, 1e-6);
  EXPECT_NEAR(bytes_sent(8000), 3 * 8 * 500, 1e-6);
}

TEST(CostModelTest, HidesOnlyTheTransfersThatComputeCovers) {
  // Each rank runs a dense head of 1 s and then a sparse one of 0.22 s.
  Workload workload = RoundWorkload();
  workload.shape.kept_row_bytes = 1e9;
  const BlockLoad block = {{.dense = true}, {.density = 0.1}, {.dense = true}, {.density = 0.1}};
  const auto predict = [&](double tensor_seconds) {
    return CostModel(workload, Nodes(2, 2, {500 / tensor_seconds, 1, 0}))
        .Predict(block, UlyssesLayout(4, 2));
  };
  // Each pass waits for its first delivery and its last return: 3 + 1 tensors, then 1 + 3.
  EXPECT_NEAR(predict(0.01).link_seconds, 16 * 0.01, 1e-9);
  EXPECT_NEAR(predict(0.01).communication_seconds, 8 * 0.01, 1e-9);
  // Links that are never idle take all the time there is.
  EXPECT_NEAR(predict(10).seconds(), 16 * 10, 1e-9);
}

TEST(CostModelTest, SelectiveFetchMovesTheUnionAndTheTail) {
  BlockLoad block = SparseBlock({0.1});
  block[0].key_unions.push_back(0.7);
  const CostModel model(RoundWorkload(), Nodes(2, 2, {6000, 6000, 0}));
  BlockLayout items = AllGatherLayout(1, 2);
  EXPECT_NEAR(model.Predict(block, items).bytes_sent, 6000, 1e-6);
  for (WorkItem& item : items) item.selective = true;
  // Half of the 70% is a rank's own.
  EXPECT_NEAR(model.Predict(block, items).bytes_sent, 2 * 6000 * (0.2 + 0.5 / 64), 1e-6);
}

TEST(CostModelTest, InterpolatesUnionsBetweenOneGroupAndAllKeys) {
  HeadLoad head;
  head.density = 0.1;
  EXPECT_EQ(KeyUnion(head, 0.25, 64), 1) << "not measured";
  head.key_unions.push_back(0.7);
  head.key_unions.push_back(0.5);
  EXPECT_DOUBLE_EQ(KeyUnion(head, 1, 64), 1);
  EXPECT_DOUBLE_EQ(KeyUnion(head, 0.5, 64), 0.7);
  EXPECT_DOUBLE_EQ(KeyUnion(head, 0.375, 64), 0.6);
  EXPECT_DOUBLE_EQ(KeyUnion(head, 1.0 / 64, 64), 0.1);
}

// The fastest whole-head hybrid: every grid, either way round, every assignment of heads to its
// columns, and selective fetch nowhere or wherever it sends less.
double BruteForce(const Case& c) {
  const int ranks = c.model.ranks();
  const int heads = static_cast<int>(c.block.size());
  double best = std::numeric_limits<double>::infinity();
  for (int columns = 1; columns <= ranks; ++columns) {
    if (ranks % columns != 0) continue;
    for (int code = 0; code < std::pow(columns, heads); ++code) {
      std::vector<int> column_of(heads);
      for (int head = 0, rest = code; head < heads; ++head, rest /= columns) {
        column_of[head] = rest % columns;
      }
      for (const bool heads_inside : {true, false}) {
        BlockLayout items = HybridLayout({columns, ranks / columns, heads_inside}, column_of);
        best = std::min(best, c.model.Predict(c.block, items).seconds());
        c.model.FetchSelectively(c.block, items);
        best = std::min(best, c.model.Predict(c.block, items).seconds());
      }
    }
  }
  return best;
}

TEST(SearchTest, IsNeverWorseThanTheBestWholeHeadHybrid) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the cases must repeat.
  int better = 0;
  for (int i = 0; i < 300; ++i) {
    const Case c = i % 2 == 0 ? RandomCase(random, 4, 6) : RandomCase(random, 5, 4);
    const double hybrid = BruteForce(c);
    const double planned = BestLayout(c.model, c.block).cost.seconds();
    ASSERT_LE(planned, hybrid * (1 + 1e-9)) << "case " << i;
    ASSERT_LE(BestWholeHeadHybrid(c.model, c.block).cost.seconds(), hybrid * (1 + 1e-9));
    better += planned < 0.99 * hybrid;
  }
  EXPECT_GT(better, 30);
}

TEST(SearchTest, GivesValidLayoutsAtTheirTruePriceForAnySizes) {
  std::mt19937 random(2);  // NOLINT(bugprone-random-generator-seed): the cases must repeat.
  for (int i = 0; i < 560; ++i) {
    const Case c = RandomCase(random, 20, i < 500 ? 40 : 150, /*masked=*/i % 2 == 1);
    const int heads = static_cast<int>(c.block.size());
    const BlockPlan plan = BestLayout(c.model, c.block);
    ASSERT_EQ(ValidationError(plan.items, heads, c.model.ranks()), std::nullopt) << i;
    ASSERT_EQ(c.model.Predict(c.block, plan.items).seconds(), plan.cost.seconds());
    ASSERT_LE(plan.cost.seconds(), BestWholeHeadHybrid(c.model, c.block).cost.seconds() * 1.000001);
  }
}

TEST(SearchTest, SplitsAHeadThatOutweighsARanksShare) {
  const CostModel model = H100s(131072, GpuNodes(4));
  const BlockLoad block = SparseBlock({0.6, 0.05, 0.05, 0.05, 0.05, 0.05, 0.05, 0.05});
  const BlockPlan plan = BestLayout(model, block);
  EXPECT_LT(plan.cost.imbalance(), 1.01);
  EXPECT_THAT(plan.description, HasSubstr("split"));
  EXPECT_LE(plan.items.size(), 3U * 4U) << "three pieces for each rank are enough";
}

TEST(SearchTest, BalancesTheVisibleWorkOfTeacherForcing) {
  const std::vector<mask::TokenGrid> clip = {{96, 22, 40}};
  const mask::Mask video(clip, {.chunk_frames = {8}, .teacher_forcing = true});
  Workload workload = H100s(1, GpuNodes(8)).workload();
  workload.shape.SetMask(video);
  BlockLoad block = SparseBlock({0.3, 0.05, 0.1});
  block.push_back({.dense = true});
  const CostModel model(workload, Nodes(8, 8, {1e18, 1e18, 0}));
  EXPECT_NEAR(model.HeadSeconds(block[3]), video.Pairs() * kGpuCosts.dense_seconds_per_pair, 1e-12);
  EXPECT_LT(BestLayout(model, block).cost.imbalance(), 1.02);
}

// With two pieces on every rank there are two rounds, and the light heads hide their transfers.
TEST(SearchTest, GivesEveryRankTheSameNumberOfPiecesWhereRoundsAreCostly) {
  const CostModel model = H100s(32768, GpuNodes(8));
  const BlockLoad block =
      SparseBlock({0.5, 0.5, 0.5, 0.5, 0.02, 0.02, 0.02, 0.02, 0.02, 0.02, 0.02, 0.02});
  const BlockPlan plan = BestLayout(model, block);
  for (int rank = 0; rank < 8; ++rank)
    EXPECT_EQ(std::ranges::count(plan.items, rank, &WorkItem::rank), 2);
  EXPECT_LT(plan.cost.imbalance(), 1.01);
}

TEST(CostModelTest, ChargesAPartOnlyForTheKeysThatItSees) {
  const std::vector<mask::TokenGrid> clips(2, {5, 10, 10});
  Workload workload = RoundWorkload();
  workload.shape.SetMask({clips, {}});
  workload.costs = {.sparse_seconds_per_key = 1e-3};
  workload.footprint = {.bytes_per_key = 1};
  const BlockCost cost = CostModel(workload, Nodes(2, 2, {6000, 600, 0}))
                             .Predict(SparseBlock({0.1}), {{0, 0, 0, 0.1}, {0, 1, 0.1, 1}});
  EXPECT_THAT(cost.rank_seconds, ElementsAre(DoubleNear(0.5, 1e-12), DoubleNear(1, 1e-12)));
  EXPECT_THAT(cost.rank_memory_bytes, ElementsAre(500, 1000));
}

TEST(SearchTest, LeavesEqualHeadsWhole) {
  const Layout whole = {UlyssesLayout(16, 8)};
  EXPECT_EQ(Propose(H100s(131072, GpuNodes(8)), {DenseBlock(16)}, whole).layout, whole);
}

TEST(SearchTest, GivesASlowRankLessWork) {
  Topology topology = GpuNodes(4);
  topology.ranks[2].slowdown = 3;
  const BlockPlan plan = BestLayout(H100s(131072, topology), DenseBlock(12));
  double heads = 0;
  for (const WorkItem& item : plan.items) heads += item.rank == 2 ? item.end - item.begin : 0;
  EXPECT_NEAR(heads, 1.2, 0.02);
}

TEST(SearchTest, FetchesSelectivelyOnlyWhereUnionsAreSmall) {
  // Parts cost nothing extra, so every rank takes some of both heads and gains by the first's
  // union.
  Costs costs = kGpuCosts;
  costs.sparse_seconds_per_key = 0;
  const CostModel model = H100s(131072, GpuNodes(4, /*per_node=*/1), costs);
  BlockLoad block = SparseBlock({0.1, 0.1});
  for (const double share : {0.55, 0.3}) block[0].key_unions.push_back(share);
  for (const double share : {1.0, 1.0}) block[1].key_unions.push_back(share);
  for (const WorkItem& item : BestLayout(model, block).items)
    EXPECT_EQ(item.selective, item.head == 0);
}

TEST(SearchTest, FetchesSelectivelyAtTheFullPriceOfParts) {
  BlockLoad block = SparseBlock({0.1, 0.1});
  for (HeadLoad& head : block) {
    for (const double share : {0.55, 0.3}) head.key_unions.push_back(share);
  }
  const BlockPlan plan = BestLayout(H100s(131072, GpuNodes(4, /*per_node=*/1)), block);
  for (const WorkItem& item : plan.items) EXPECT_TRUE(item.selective);
}

TEST(SearchTest, GivesUpBalanceWhenLinksAreTooSlowToPayForIt) {
  const BlockLoad block = SparseBlock({0.3, 0.1, 0.1, 0.1});
  const auto plan = [&](double speed) {
    return BestLayout(H100s(131072, Nodes(4, 1, {1e12, speed, 0})), block);
  };
  EXPECT_LT(plan(1e12).cost.imbalance(), 1.01);
  EXPECT_EQ(plan(1e9).description, "whole heads");
}

TEST(SearchTest, SendsAHeadToFewNodes) {
  std::vector<double> densities(16);
  for (int head = 0; head < 16; ++head) densities[head] = 0.04 + 0.02 * head;
  const CostModel model = H100s(520000, GpuNodes(64));
  const BlockPlan plan = BestLayout(model, SparseBlock(densities));
  std::set<std::pair<int, int>> heads_on_nodes;
  for (const WorkItem& item : plan.items) heads_on_nodes.emplace(item.head, item.rank / 8);
  EXPECT_LE(heads_on_nodes.size(), 16U + 7U) << "at most one cut between two nodes";
  EXPECT_LT(plan.cost.imbalance(), 1.1);
}

CostModel ByContent(int64_t tokens, Topology topology) {
  Workload workload = H100s(tokens, topology).workload();
  workload.shape.groups_by_content = true;
  return {workload, std::move(topology)};
}

// Four dense heads, and then eight of which half the queries select `half_union` of the keys.
BlockLoad DenseAndLocalHeads(double half_union) {
  BlockLoad block = DenseBlock(4);
  block.resize(12, {.density = 0.05, .key_unions = {half_union}});
  return block;
}

TEST(SearchTest, LeavesLocalHeadsQueriesOnTheirNodeAndDenseHeadsWhole) {
  const CostModel model = ByContent(75600, Nodes(8, 4, {3e11, 1e9, 0}));
  const BlockLoad block = DenseAndLocalHeads(0.55);
  const BlockPlan plan = BestLayout(model, block);
  std::vector<std::set<int>> nodes_of(block.size());
  for (const WorkItem& item : plan.items) nodes_of[item.head].insert(item.rank / 4);
  for (size_t head = 0; head < block.size(); ++head) {
    EXPECT_EQ(nodes_of[head].size(), block[head].dense ? 1 : 2) << "head " << head;
  }
  EXPECT_LT(plan.cost.bytes_between_nodes,
            0.5 * model.Predict(block, UlyssesLayout(12, 8)).bytes_between_nodes);
}

TEST(OwnerCutTest, TakesOnlyHeadsThatSendLessOnNodesOfConsecutiveRanks) {
  Topology topology = GpuNodes(8, 4);
  EXPECT_THAT(HeadsThatSendLessWithLocalQueries(H100s(75600, topology), DenseAndLocalHeads(0.55)),
              ElementsAre(4, 5, 6, 7, 8, 9, 10, 11));
  EXPECT_THAT(HeadsThatSendLessWithLocalQueries(H100s(75600, topology), DenseAndLocalHeads(1)),
              IsEmpty());
  std::swap(topology.ranks[1], topology.ranks[6]);
  EXPECT_THAT(HeadsThatSendLessWithLocalQueries(H100s(75600, topology), DenseAndLocalHeads(0.55)),
              IsEmpty());
}

TEST(OwnerCutTest, CutsBetweenCellsAndKeepsTheNodesEven) {
  const std::vector<int> heads = {4, 5, 6, 7, 8, 9, 10, 11};
  for (const int nodes : {2, 3, 5}) {
    for (int64_t tokens = 45000; tokens < 140000; tokens += 7919) {
      const CostModel model = ByContent(tokens, GpuNodes(2 * nodes, 2));
      std::vector<int64_t> groups(nodes);
      for (const Piece& share : CutByOwner(model, DenseAndLocalHeads(0.55), heads)) {
        EXPECT_EQ(share.groups.begin % 32, 0);
        groups[share.bin] += share.groups.size();
      }
      EXPECT_EQ(std::reduce(groups.begin(), groups.end()), 8 * model.groups().count());
      for (int node = 0; node < nodes; ++node) {
        EXPECT_NEAR(groups[node],
                    8 * kernels::CeilDiv(ShardTokens(node, nodes, tokens, 256).size(), 256), 32);
      }
    }
  }
}

TEST(SearchTest, StaysWithinMemory) {
  Workload workload = RoundWorkload();
  workload.footprint = {.bytes_per_key = 1};
  Topology topology = Nodes(2, 2, {1e9, 1e9, 0});
  const BlockLoad block = SparseBlock({0.45, 0.01, 0.01, 0.01});
  const BlockCost free = BestLayout(CostModel(workload, topology), block).cost;
  EXPECT_GT(std::ranges::max(free.rank_memory_bytes), 2000);

  topology.attention_memory_bytes = 2000;  // Two heads' keys.
  const BlockCost tight = BestLayout(CostModel(workload, topology), block).cost;
  EXPECT_THAT(tight.rank_memory_bytes, ElementsAre(2000, 2000));
  EXPECT_EQ(tight.excess_bytes, 0);
  EXPECT_GT(tight.seconds(), free.seconds());
}

}  // namespace
}  // namespace dsv::layout
