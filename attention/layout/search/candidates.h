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
  // What kind of layout this is, for people.
  std::string description;
};

// A layout that fits in memory beats one that does not; then the faster wins; then the earlier.
// `model` and `block` must outlive this.
class Candidates {
 public:
  Candidates(const CostModel& model, const BlockLoad& block) : model_(model), block_(block) {}

  const CostModel& model() const { return model_; }
  const BlockLoad& block() const { return block_; }

  // False if a layout that takes at least this long is sure to lose.
  bool CouldBeBest(double seconds) const;

  // Enters `items` twice: fetching every key, and fetching selectively wherever that sends less.
  void Enter(BlockLayout items, std::string_view description);

  // Something must have been entered.
  BlockPlan TakeBest() { return std::move(*best_); }

 private:
  void Judge(const BlockLayout& items, std::string_view description, bool selective);

  const CostModel& model_;
  const BlockLoad& block_;
  std::optional<BlockPlan> best_;
};

}  // namespace dsv::layout
