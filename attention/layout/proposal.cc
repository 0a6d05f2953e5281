#include "attention/layout/proposal.h"

#include <algorithm>
#include <iomanip>
#include <sstream>
#include <utility>

#include "attention/layout/search/search.h"

namespace dsv::layout {
namespace {

// A block keeps its layout unless another layout saves this fraction of the block's time.
constexpr double kBlockGain = 0.01;

bool HasBands(const CostModel& model, const BlockLoad& block) {
  const size_t bands = model.workload().band_shares.size();
  return bands > 0 && std::ranges::all_of(block, [&](const HeadLoad& head) {
           return head.band_densities.size() == bands;
         });
}

// Averages each head's density over the diffusion noise levels, since one layout serves all levels.
BlockLoad MeanOverBands(const CostModel& model, BlockLoad block) {
  if (!HasBands(model, block)) return block;
  const std::vector<double>& shares = model.workload().band_shares;
  for (HeadLoad& head : block) {
    double dense_share = 0;
    head.density = 0;
    for (size_t band = 0; band < shares.size(); ++band) {
      head.density += shares[band] * head.band_densities[band];
      if (head.band_densities[band] == 1) dense_share += shares[band];
    }
    head.dense = dense_share > 0.75;
  }
  return block;
}

BlockCost PredictOverBands(const CostModel& model, BlockLoad block, const BlockLayout& items) {
  if (!HasBands(model, block)) return model.Predict(block, items);
  const std::vector<double>& shares = model.workload().band_shares;
  BlockCost mean = {.rank_seconds = std::vector<double>(model.ranks()),
                    .rank_memory_bytes = std::vector<double>(model.ranks())};
  for (size_t band = 0; band < shares.size(); ++band) {
    for (HeadLoad& head : block) {
      head.density = head.band_densities[band];
      head.dense = head.density == 1;
    }
    const BlockCost cost = model.Predict(block, items);
    for (const auto figure :
         {&BlockCost::compute_seconds, &BlockCost::communication_seconds, &BlockCost::link_seconds,
          &BlockCost::bytes_sent, &BlockCost::bytes_between_nodes}) {
      mean.*figure += shares[band] * cost.*figure;
    }
    for (const auto figure : {&BlockCost::kept_row_bytes, &BlockCost::excess_bytes}) {
      mean.*figure = std::max(mean.*figure, cost.*figure);
    }
    for (int rank = 0; rank < model.ranks(); ++rank) {
      mean.rank_seconds[rank] += shares[band] * cost.rank_seconds[rank];
      mean.rank_memory_bytes[rank] =
          std::max(mean.rank_memory_bytes[rank], cost.rank_memory_bytes[rank]);
    }
  }
  return mean;
}

}  // namespace

ModelCost::ModelCost(const std::vector<BlockCost>& blocks)
    : rank_seconds(blocks.front().rank_seconds.size()) {
  double slowest = 0;
  double mean = 0;
  for (const BlockCost& block : blocks) {
    for (size_t rank = 0; rank < rank_seconds.size(); ++rank) {
      rank_seconds[rank] += block.rank_seconds[rank];
    }
    slowest += block.compute_seconds;
    mean += block.mean_compute_seconds();
    seconds += block.seconds();
  }
  imbalance = slowest / mean;
}

std::string DescribeChange(const ModelCost& before, const ModelCost& after) {
  std::ostringstream text;
  text << std::fixed << std::setprecision(1) << "attention " << before.seconds * 1e3 << " ms to "
       << after.seconds * 1e3 << " ms, imbalance " << std::setprecision(2) << before.imbalance
       << " to " << after.imbalance;
  return text.str();
}

double Proposal::Gain() const { return 1 - ModelCost(after).seconds / ModelCost(before).seconds; }

std::vector<BlockCost> PredictLayout(const CostModel& model, const std::vector<BlockLoad>& loads,
                                     const Layout& layout) {
  std::vector<BlockCost> costs;
  costs.reserve(layout.size());
  for (size_t block = 0; block < layout.size(); ++block) {
    costs.push_back(PredictOverBands(model, loads[block], layout[block]));
  }
  return costs;
}

Proposal Propose(const CostModel& model, const std::vector<BlockLoad>& loads,
                 const Layout& current) {
  Proposal proposal = {.layout = current, .before = PredictLayout(model, loads, current)};
  proposal.after = proposal.before;
  proposal.changes.resize(current.size());
  for (size_t block = 0; block < current.size(); ++block) {
    BlockPlan best = BestLayout(model, MeanOverBands(model, loads[block]));
    if (HasBands(model, loads[block]))
      best.cost = PredictOverBands(model, loads[block], best.items);
    const BlockCost& old = proposal.before[block];
    if (best.cost.excess_bytes > old.excess_bytes ||
        best.cost.seconds() > old.seconds() * (1 - kBlockGain)) {
      continue;
    }
    proposal.layout[block] = std::move(best.items);
    proposal.after[block] = std::move(best.cost);
    proposal.changes[block] = std::move(best.description);
  }
  return proposal;
}

}  // namespace dsv::layout
