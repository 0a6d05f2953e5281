// Keeps the best of the layouts that the searches propose for one block.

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
  // The kind of layout, in words for the user.
  std::string description;
};

// These are the bytes by which a layout exceeds the memory, and then its time. Lower is better.
using Score = std::pair<double, double>;

// The layout with the lowest score wins, and on a tie the one entered first. `model` and `block`
// must outlive this object.
class Candidates {
 public:
  Candidates(const CostModel& model, const BlockLoad& block) : model_(model), block_(block) {}

  const CostModel& model() const { return model_; }
  const BlockLoad& block() const { return block_; }

  // Returns false if a layout that takes at least `seconds` is sure to lose.
  bool CouldBeBest(double seconds) const;

  // Prices `items` twice: once fetching every key, and once fetching only the selected keys
  // wherever that sends less. It keeps the result if it is the best so far, and returns the better
  // of the two scores.
  Score Enter(BlockLayout items, std::string_view description);

  // From now on, a layout's score adds a penalty for imbalance to its time. A layout also serves
  // clips that are longer than the one that is priced, and there compute weighs more against
  // transfers. No layout wins that is slower than the best so far, of which there must be one.
  void PreferBalance() { slowest_allowed_ = {best_->cost.excess_bytes, best_->cost.seconds()}; }

  // At least one layout must have been entered.
  BlockPlan TakeBest() { return std::move(*best_); }

 private:
  Score ScoreOf(const BlockCost& cost, double scale = 1) const;
  Score Judge(const BlockLayout& items, std::string_view description, bool selective);

  const CostModel& model_;
  const BlockLoad& block_;
  std::optional<BlockPlan> best_;
  std::optional<Score> slowest_allowed_;
};

}  // namespace dsv::layout
