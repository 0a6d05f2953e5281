// Predicts the rounds in which the executor (attention/execution/executor.h) runs a block's
// self-attention, and simulates a forward or backward pass through them. A round is one exchange of
// inputs between the ranks, followed by at most one kernel call on each rank.

#pragma once

#include <span>
#include <vector>

#include "attention/layout/cost_model.h"

namespace dsv::layout {

// Returns each item's round, or 0 for an item that is empty in a clip of this size. This must agree
// with attention/execution/schedule.h. It is only an estimate if a rank has several items that read
// the same keys, because the executor runs those together or one right after another.
std::vector<int> RoundsOf(const CostModel& model, const BlockLoad& block, const BlockLayout& items);

// The times that one round takes to send its inputs, and to send its results back.
struct RoundTransfers {
  double delivery_seconds = 0;
  double return_seconds = 0;
};

// Returns the time of one pass, in which transfers overlap compute as they do in the executor.
// Transfers run one at a time. First the inputs of every round are delivered, and a rank starts a
// round when its inputs have arrived. Then each round's results are returned, once all ranks have
// computed that round.
//
// `compute_seconds` is indexed by round and then by rank, and covers both passes; this pass takes
// `share` of it. Set `reversed` for the backward pass, which runs the rounds from last to first.
double PassSeconds(std::span<const RoundTransfers> rounds, std::span<const double> compute_seconds,
                   double share, bool reversed);

}  // namespace dsv::layout
