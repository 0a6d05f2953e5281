// Predicts the rounds in which the executor (attention/execution/executor.h) runs a block's
// self-attention, and simulates a forward or backward pass through them. A round is one exchange of
// inputs between the ranks, followed by at most one kernel call on each rank.

#pragma once

#include <span>
#include <vector>

#include "attention/layout/cost_model.h"

namespace dsv::layout {

// Returns the round, counted from 0, of each item (a range of one head's queries that one rank
// computes). An item that covers no queries at `model`'s clip size gets round 0. Keep this function
// consistent with MakeSchedule in attention/execution/schedule.h. The two may differ only if a rank
// has several items that read the same keys, because MakeSchedule regroups such items.
std::vector<int> RoundsOf(const CostModel& model, const BlockLoad& block, const BlockLayout& items);

// The times that one round takes to send its inputs, and to send its results back.
struct RoundTransfers {
  double delivery_seconds = 0;
  double return_seconds = 0;
};

// Returns the time of one forward or backward pass, with transfers overlapping compute as in the
// executor. Transfers run one at a time. First the inputs of all rounds are sent, and a rank starts
// a round once that round's inputs have arrived. Then each round's results are sent back, once all
// ranks have computed that round.
//
// `compute_seconds` is [rounds, ranks] and covers forward plus backward. `share` is the simulated
// pass's fraction of that time. `reversed` runs the last round first, as the backward pass does.
double PassSeconds(std::span<const RoundTransfers> rounds, std::span<const double> compute_seconds,
                   double share, bool reversed);

}  // namespace dsv::layout
