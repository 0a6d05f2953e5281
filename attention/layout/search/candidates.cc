#include "attention/layout/search/candidates.h"

#include <algorithm>
#include <utility>

namespace dsv::layout {
namespace {

// A new layout replaces the best layout only if the new time is below this fraction of the best
// time, so that rounding errors do not decide between equally fast layouts.
constexpr double kTie = 1 - 1e-12;
// The penalty for uneven compute is kIdleWeight times the mean time that a rank waits for the
// slowest rank, but at most the fraction kMostPenalty of the layout's time.
constexpr double kIdleWeight = 2;
constexpr double kMostPenalty = 0.05;

}  // namespace

bool Candidates::CouldBeBest(double seconds) const {
  return !best_ || best_->cost.excess_bytes > 0 || seconds < best_->cost.seconds() * kTie;
}

Score Candidates::Add(BlockLayout items, std::string_view description) {
  const Score plain = Evaluate(items, description, /*selective=*/false);
  if (!model_.FetchSelectively(block_, items)) return plain;
  return std::min(plain, Evaluate(items, description, /*selective=*/true));
}

Score Candidates::ScoreOf(const BlockCost& cost, double scale) const {
  const double idle_seconds = cost.compute_seconds - cost.mean_compute_seconds();
  const double penalty = std::min(kIdleWeight * idle_seconds, kMostPenalty * cost.seconds());
  return {cost.excess_bytes, scale * (cost.seconds() + (slowest_allowed_ ? penalty : 0))};
}

Score Candidates::Evaluate(const BlockLayout& items, std::string_view description, bool selective) {
  BlockCost cost = model_.Predict(block_, items);
  const Score score = ScoreOf(cost);
  if (slowest_allowed_ && Score(cost.excess_bytes, cost.seconds()) > *slowest_allowed_)
    return score;
  if (!best_ || score < ScoreOf(best_->cost, kTie)) {
    best_ = {.items = items, .cost = std::move(cost), .description = std::string(description)};
    if (selective) best_->description += ", selective fetch";
  }
  return score;
}

}  // namespace dsv::layout
