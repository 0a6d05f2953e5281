#include "attention/layout/search/candidates.h"

#include <utility>

namespace dsv::layout {
namespace {

// A layout must win by more than this factor, so that rounding does not decide between equal
// layouts.
constexpr double kTie = 1 - 1e-12;

}  // namespace

bool Candidates::CouldBeBest(double seconds) const {
  return !best_ || best_->cost.excess_bytes > 0 || seconds < best_->cost.seconds() * kTie;
}

void Candidates::Enter(BlockLayout items, std::string_view description) {
  Judge(items, description, /*selective=*/false);
  if (model_.FetchSelectively(block_, items)) Judge(items, description, /*selective=*/true);
}

void Candidates::Judge(const BlockLayout& items, std::string_view description, bool selective) {
  BlockCost cost = model_.Price(block_, items);
  if (best_) {
    const BlockCost& best = best_->cost;
    const bool wins = cost.excess_bytes == best.excess_bytes
                          ? cost.seconds() < best.seconds() * kTie
                          : cost.excess_bytes < best.excess_bytes;
    if (!wins) return;
  }
  best_ = {.items = items, .cost = std::move(cost), .description = std::string(description)};
  if (selective) best_->description += ", selective fetch";
}

}  // namespace dsv::layout
