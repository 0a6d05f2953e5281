// Searches for a faster layout (assignment of heads and queries to ranks; see layout.h) for every
// transformer block of a model.

#pragma once

#include <string>
#include <vector>

#include "attention/layout/cost_model.h"

namespace dsv::layout {

// Adds up the costs of a model's blocks.
struct ModelCost {
  explicit ModelCost(const std::vector<BlockCost>& blocks);

  std::vector<double> rank_seconds;  // Each rank's compute time.
  double seconds = 0;                // Compute time plus non-overlapped transfer time.
  // The slowest rank's compute time divided by the mean over the ranks. Ranks wait for each other
  // after every block, so the numerator adds up the slowest rank's time in each block.
  double imbalance = 1;
};

// Returns, for example, "attention 9.0 ms to 6.1 ms, imbalance 1.50 to 1.02".
std::string DescribeChange(const ModelCost& before, const ModelCost& after);

struct Proposal {
  Layout layout;
  // Each block's cost under the current layout, and under the proposed one.
  std::vector<BlockCost> before;
  std::vector<BlockCost> after;
  // Describes each block's new layout for the user. The text is empty for an unchanged block.
  std::vector<std::string> changes;

  // Returns the fraction of attention's time that the proposed layout saves.
  double Gain() const;
};

// Returns each block's predicted cost. If the heads' sparsity depends on the diffusion noise level,
// times and bytes sent are averaged over the noise levels.
std::vector<BlockCost> PredictLayout(const CostModel& model, const std::vector<BlockLoad>& loads,
                                     const Layout& layout);

// Proposes the fastest layout found for each block. A block keeps its current layout unless the new
// layout is at least 1% faster and exceeds the memory limit by no more than the current layout.
Proposal Propose(const CostModel& model, const std::vector<BlockLoad>& loads,
                 const Layout& current);

}  // namespace dsv::layout
