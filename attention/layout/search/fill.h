// Cuts heads by query groups so that some bins, which are nodes or ranks, finish together.

#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "attention/layout/layout.h"

namespace dsv::layout {

// Some groups of one head, and what they weigh.
struct Piece {
  int head = 0;
  GroupRange groups;
  double group_weight = 0;
  double part_weight = 0;  // Paid by each bin that takes some of the groups.
  double weight = 0;       // Of them all in one bin.
};

struct Share {
  int head = 0;
  GroupRange groups;
  int bin = 0;

  bool operator==(const Share&) const = default;
};

// Throughout, a bin takes `slowdowns` times the weight that it is given.

// Every piece that a bin touches costs it that head's keys and values, so fills cap the pieces in a
// bin. With P pieces and N equal bins, ceil(P / N) is the least cap that holds them all, and
// ceil((P + N - 1) / N) always allows an even cut.
struct Caps {
  int least;
  int most;
};
Caps CapsFor(int pieces, std::span<const double> slowdowns);

// Fills each bin in turn, up to the earliest deadline that bisection finds. A bin cuts at most one
// piece.
std::vector<Share> FillInTurn(std::vector<Piece> pieces, std::span<const double> slowdowns,
                              int cap);

// Cuts nothing: each piece, heaviest first, goes to the bin that would finish it soonest.
std::vector<Share> DealWhole(std::vector<Piece> pieces, std::span<const double> slowdowns);

// Deals out whole the pieces that fit, and spreads the heaviest over what room is left in all bins.
// Every bin then starts on heavy work, which hides the transfers of the light.
std::vector<Share> SpreadHeaviest(std::vector<Piece> pieces, std::span<const double> slowdowns);

}  // namespace dsv::layout
