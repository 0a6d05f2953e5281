#include "attention/layout/rebalance.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "attention/layout/search/search.h"

namespace dsv::layout {
namespace {

// Gains are shares of the current layout's attention time. A block keeps its layout for less:
constexpr double kBlockGain = 0.01;
// What a new layout must gain once the last has settled, and before that.
constexpr double kSettledGain = 0.03;
constexpr double kUrgentGain = 0.15;
// No layout is replaced sooner than this, so that each gets measured.
constexpr int64_t kLeastSteps = 10;
// A layout settles after a quarter of the steps before it, within these bounds: sparsity moves fast
// at first and slowly later.
constexpr int64_t kLeastSettlingSteps = 20;
constexpr int64_t kMostSettlingSteps = 500;

double Seconds(const std::vector<BlockCost>& blocks) {
  double seconds = 0;
  for (const BlockCost& block : blocks) seconds += block.seconds();
  return seconds;
}

bool HasBands(const CostModel& model, const BlockLoad& block) {
  const size_t bands = model.workload().band_shares.size();
  return bands > 0 && std::ranges::all_of(block, [&](const HeadLoad& head) {
           return head.band_densities.size() == bands;
         });
}

// One layout serves all bands, so it is sought for each head's mean density.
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

BlockCost PriceOverBands(const CostModel& model, BlockLoad block, const BlockLayout& items) {
  if (!HasBands(model, block)) return model.Price(block, items);
  const std::vector<double>& shares = model.workload().band_shares;
  BlockCost mean = {.rank_seconds = std::vector<double>(model.ranks()),
                    .rank_memory_bytes = std::vector<double>(model.ranks())};
  for (size_t band = 0; band < shares.size(); ++band) {
    for (HeadLoad& head : block) {
      head.density = head.band_densities[band];
      head.dense = head.density == 1;
    }
    const BlockCost cost = model.Price(block, items);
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

double Proposal::Gain() const { return 1 - Seconds(after) / Seconds(before); }

std::vector<BlockCost> PriceLayout(const CostModel& model, const std::vector<BlockLoad>& loads,
                                   const Layout& layout) {
  std::vector<BlockCost> costs;
  costs.reserve(layout.size());
  for (size_t block = 0; block < layout.size(); ++block) {
    costs.push_back(PriceOverBands(model, loads[block], layout[block]));
  }
  return costs;
}

Proposal Propose(const CostModel& model, const std::vector<BlockLoad>& loads,
                 const Layout& current) {
  Proposal proposal = {.layout = current, .before = PriceLayout(model, loads, current)};
  proposal.after = proposal.before;
  proposal.changes.resize(current.size());
  for (size_t block = 0; block < current.size(); ++block) {
    BlockPlan best = BestLayout(model, MeanOverBands(model, loads[block]));
    if (HasBands(model, loads[block])) best.cost = PriceOverBands(model, loads[block], best.items);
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

std::optional<double> RequiredGain(std::optional<int64_t> changed_step, int64_t step) {
  if (!changed_step) return kSettledGain;
  const int64_t age = step - *changed_step;
  if (age < kLeastSteps) return std::nullopt;
  const int64_t settling = std::clamp(*changed_step / 4, kLeastSettlingSteps, kMostSettlingSteps);
  return age < settling ? kUrgentGain : kSettledGain;
}

double GainAfterRefutation(double required, double refuted_gain) {
  return std::max(required, refuted_gain + kSettledGain);
}

std::optional<double> MeasuredSlowdown(std::span<const TimedStep> before,
                                       std::span<const TimedStep> after) {
  constexpr int kLeastCompared = 5;
  constexpr double kDensityTolerance = 0.03;
  std::vector<double> ratios;
  std::vector<bool> compared_before(before.size());
  int compared_after = 0;
  for (const TimedStep& later : after) {
    const size_t earlier_ratios = ratios.size();
    for (size_t i = 0; i < before.size(); ++i) {
      if (before[i].tokens != later.tokens || !(before[i].seconds > 0 && later.seconds > 0) ||
          std::abs(before[i].density - later.density) > kDensityTolerance * later.density) {
        continue;
      }
      ratios.push_back(later.seconds / before[i].seconds);
      compared_before[i] = true;
    }
    compared_after += ratios.size() > earlier_ratios;
  }
  if (compared_after < kLeastCompared ||
      std::ranges::count(compared_before, true) < kLeastCompared) {
    return std::nullopt;
  }
  // Nine pairs in ten must say so.
  std::ranges::sort(ratios);
  const double median = ratios[ratios.size() / 2];
  if (ratios[ratios.size() / 10] <= 1 || median < 1 + kSettledGain) return std::nullopt;
  return median;
}

}  // namespace dsv::layout
