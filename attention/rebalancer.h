// Keeps a layout suited to the heads' densities from inside the ranks, with no coordinator.

#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "attention/exchange/process_group.h"
#include "attention/layout/cost_model.h"
#include "attention/sparsity/controller.h"

namespace dsv::attention {

// Every rank of a context-parallel group makes the same calls.
class Rebalancer {
 public:
  // `controller` must outlive this.
  Rebalancer(const sparsity::Controller& controller, const layout::Costs& costs,
             ProcessGroup context);

  // After each step. If another layout gains enough, it replaces `current`, says so in `notes` and
  // returns true.
  bool Update(int64_t step, bool heads_changed, layout::Layout& current,
              std::vector<std::string>& notes);

 private:
  layout::CostModel Model() const;
  layout::Layout Share(const layout::Layout& first_ranks) const;

  const sparsity::Controller& controller_;
  layout::Costs costs_;
  ProcessGroup context_;
  std::vector<layout::Rank> ranks_;
  std::optional<int64_t> changed_step_;
  std::optional<double> gain_missed_;  // What the search last failed to gain for these heads.
};

}  // namespace dsv::attention
