// Bin packing for heads. A bin is a node or a rank. Heads may be cut between query groups so that
// all bins finish at the same time.

#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "attention/layout/layout.h"

namespace dsv::layout {

// A range of one head's query groups that is still to be assigned. Its weights are times.
struct Piece {
  int head = 0;
  GroupRange groups;
  double group_weight = 0;
  double part_weight = 0;  // Paid once by each bin that takes any of the groups.
  double end_weight = 0;   // Paid by the bin that takes the last groups.
  double weight = 0;       // The total if one bin takes all of the groups.
};

// A range of one head's query groups, and the bin that it is assigned to.
struct Share {
  int head = 0;
  GroupRange groups;
  int bin = 0;

  bool operator==(const Share&) const = default;
};

// In every function below, a bin's time is its entry in `slowdowns` times the weight that it is
// given.

// The range of caps worth trying on the number of pieces in a bin. A cap helps because a bin must
// fetch the keys and values of every head that it has a piece of. With P pieces and N equal bins,
// ceil(P / N) is the lowest cap that holds them all, and ceil((P + N - 1) / N) always allows an
// even cut.
struct Caps {
  int least;
  int most;
};
Caps CapsFor(int pieces, std::span<const double> slowdowns);

// Fills one bin after another up to a common deadline, and bisects for the earliest deadline that
// leaves no work over. Each bin cuts at most one piece.
std::vector<Share> FillInTurn(std::vector<Piece> pieces, std::span<const double> slowdowns,
                              int cap);

// Assigns whole pieces, heaviest first, each to the bin that would finish it soonest.
std::vector<Share> DealWhole(std::vector<Piece> pieces, std::span<const double> slowdowns);

// Assigns the lighter pieces whole, and spreads the heaviest over the room that is left in all
// bins. Every bin then starts on heavy work, which hides the transfers for its light work.
std::vector<Share> SpreadHeaviest(std::vector<Piece> pieces, std::span<const double> slowdowns);

}  // namespace dsv::layout
