#include "attention/layout/search/candidates.h"

#include <algorithm>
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

Score Candidates::Enter(BlockLayout items, std::string_view description) {
  const Score plain = Judge(items, description, /*selective=*/false);
  if (!model_.FetchSelectively(block_, items)) return plain;
  return std::min(plain, Judge(items, description, /*selective=*/true));
}

Score Candidates::Judge(const BlockLayout& items, std::string_view description, bool selective) {
  BlockCost cost = model_.Price(block_, items);
  const Score score = {cost.excess_bytes, cost.seconds()};
  if (!best_ || score < Score(best_->cost.excess_bytes, best_->cost.seconds() * kTie)) {
    best_ = {.items = items, .cost = std::move(cost), .description = std::string(description)};
    if (selective) best_->description += ", selective fetch";
  }
  return score;
}

}  // namespace dsv::layout
