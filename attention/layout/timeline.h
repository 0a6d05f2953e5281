// Plays out a block's two passes as the executor runs them, to find how much of the links' time
// compute hides.
//
// Transfers run one at a time: every round's delivery, and then each round's return once all ranks
// have computed that round. A rank computes a round when its delivery has arrived.

#pragma once

#include <span>

namespace dsv::layout {

struct RoundTransfers {
  double delivery_seconds = 0;
  double return_seconds = 0;
};

// `rounds` is by round, and `compute_seconds` by round and then by rank; the pass takes `share` of
// the compute, and runs the rounds backwards if `reversed`.
double PassSeconds(std::span<const RoundTransfers> rounds, std::span<const double> compute_seconds,
                   double share, bool reversed);

}  // namespace dsv::layout
