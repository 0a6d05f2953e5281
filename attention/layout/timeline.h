// Simulates one pass of a block as the executor runs it, to find how much of the transfers' time is
// hidden behind compute.
//
// Transfers run one at a time. First the inputs of every round are delivered. Then each round's
// results are returned, once all ranks have computed that round. A rank starts a round when its
// inputs have arrived.

#pragma once

#include <span>

namespace dsv::layout {

struct RoundTransfers {
  double delivery_seconds = 0;
  double return_seconds = 0;
};

// Returns the time of the pass. `compute_seconds` is indexed by round and then by rank, and covers
// both passes; this pass takes `share` of it. The backward pass runs the rounds `reversed`.
double PassSeconds(std::span<const RoundTransfers> rounds, std::span<const double> compute_seconds,
                   double share, bool reversed);

}  // namespace dsv::layout
