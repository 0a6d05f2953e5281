#include "attention/layout/rebalance.h"

#include <algorithm>
#include <utility>

#include "attention/layout/search.h"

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

}  // namespace

double Proposal::Gain() const { return 1 - Seconds(after) / Seconds(before); }

std::vector<BlockCost> PriceLayout(const CostModel& model, const std::vector<BlockLoad>& loads,
                                   const Layout& layout) {
  std::vector<BlockCost> costs;
  costs.reserve(layout.size());
  for (size_t block = 0; block < layout.size(); ++block) {
    costs.push_back(model.Price(loads[block], layout[block]));
  }
  return costs;
}

Proposal Propose(const CostModel& model, const std::vector<BlockLoad>& loads,
                 const Layout& current) {
  Proposal proposal = {.layout = current, .before = PriceLayout(model, loads, current)};
  proposal.after = proposal.before;
  proposal.changes.resize(current.size());
  for (size_t block = 0; block < current.size(); ++block) {
    BlockPlan best = BestLayout(model, loads[block]);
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

}  // namespace dsv::layout
