// Keeps the best of the candidate layouts (see ../layout.h) for one transformer block.

#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "attention/layout/cost_model.h"

namespace dsv::layout {

struct BlockPlan {
  BlockLayout items;
  BlockCost cost;
  // Describes the layout for the user, for example "whole heads".
  std::string description;
};

// Ranks candidates; lower is better. `first` is the number of bytes by which a rank would exceed
// its memory limit. `second` is the predicted time in seconds, and breaks ties.
using Score = std::pair<double, double>;

// Keeps the layout with the lowest score, or the earlier layout in a tie. `model` and `block` must
// outlive this object.
class Candidates {
 public:
  Candidates(const CostModel& model, const BlockLoad& block) : model_(model), block_(block) {}

  const CostModel& model() const { return model_; }
  const BlockLoad& block() const { return block_; }

  // Returns false if a layout that takes at least `seconds` cannot beat the best layout so far.
  bool CouldBeBest(double seconds) const;

  // Scores two versions of the layout `items`. In one, ranks fetch every key. In the other, ranks
  // fetch only the keys that sparse attention selects, wherever that sends fewer bytes. Keeps a
  // version that is the best so far, and returns the lower of the two scores.
  Score Add(BlockLayout items, std::string_view description);

  // Makes later scores penalize uneven compute times across ranks, because on clips longer than the
  // modelled clip, balanced compute matters more than transfers. Layouts slower than the best
  // layout at the time of this call are still rejected. Add must already have been called.
  void PreferBalance() { slowest_allowed_ = {best_->cost.excess_bytes, best_->cost.seconds()}; }

  // Add must have been called at least once.
  BlockPlan TakeBest() { return std::move(*best_); }

 private:
  Score ScoreOf(const BlockCost& cost, double scale = 1) const;
  Score Evaluate(const BlockLayout& items, std::string_view description, bool selective);

  const CostModel& model_;
  const BlockLoad& block_;
  std::optional<BlockPlan> best_;
  std::optional<Score> slowest_allowed_;
};

}  // namespace dsv::layout
