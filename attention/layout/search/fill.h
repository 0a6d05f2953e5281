// Balances a transformer block's attention heads over bins, where a bin is a node or a rank. A
// head's queries may be split into pieces so that all bins finish at the same time.

#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "attention/layout/cost_model.h"

namespace dsv::layout {

// A range of one head's query groups (see ../query_groups.h), and the bin that computes it.
struct Piece {
  int head = 0;
  GroupRange groups;
  int bin = 0;

  bool operator==(const Piece&) const = default;
};

// A cap is the limit on the number of pieces in one bin. More pieces cost time: a bin fetches the
// keys and values of every piece's head, and the bin with the most pieces sets the number of rounds
// of transfers (see ../rounds.h). With P pieces and N equally fast bins, `least` is ceil(P / N),
// the lowest cap that fits all pieces. `most` is ceil((P + N - 1) / N), which allows enough splits
// to divide the work evenly.
struct Caps {
  int least;
  int most;
};

// Each packing method below is a different heuristic for assigning the constructor's `pieces` to
// bins. A method may split pieces further, and returns all the pieces with Piece::bin set.
class Packer {
 public:
  // `fetch_seconds` is the time to fetch all of one head's keys, or all of its queries. A piece
  // with a fraction f of a head's queries needs those queries and all the head's keys. So the
  // piece's weight (cost in seconds) is its compute time plus (1 + f) * `fetch_seconds`. A bin's
  // time is the total weight of its pieces multiplied by its entry in `slowdowns`. `placed` lists
  // pieces whose bins are already fixed. `model`, `block` and `slowdowns` must outlive the packer.
  Packer(const CostModel& model, const BlockLoad& block, std::span<const Piece> pieces,
         std::span<const double> slowdowns, double fetch_seconds,
         std::span<const Piece> placed = {});

  Caps UsefulCaps() const;

  // Fills one bin after another up to a common finishing time, and binary-searches for the earliest
  // time at which all the work fits. A bin gets at most `cap` pieces, of which at most one is cut.
  std::vector<Piece> FillInTurn(int cap) const;

  // Splits the heaviest pieces into equal parts until there are `cap` parts for each bin. Assigns
  // the parts, heaviest first, to the bins that would finish soonest. Then moves the split points
  // so that the bins finish together. With `whole_first`, unsplit pieces are assigned first.
  std::vector<Piece> SplitAndAssign(int cap, bool whole_first) const;

  // Assigns each piece, heaviest first and unsplit, to the bin that would finish soonest.
  std::vector<Piece> AssignWhole() const { return SplitAndAssign(0, /*whole_first=*/true); }

  // Starts from AssignWhole, then repeatedly moves part of a piece from the busiest bin to the
  // least busy bin, until a move saves under 1% of the busiest bin's time.
  std::vector<Piece> AssignAndTrim() const;

  // Assigns the lighter pieces whole, and splits the heaviest pieces over all bins. Every bin then
  // starts with a long computation, which overlaps the transfers for the bin's lighter pieces.
  std::vector<Piece> SpreadHeaviest() const;

 private:
  struct WeightedPiece {
    double weight;
    int head;
    GroupRange groups;

    bool operator<(const WeightedPiece& other) const {
      return weight != other.weight ? weight < other.weight : head < other.head;
    }
  };

  // A piece that will be split into `count` parts.
  struct Split {
    WeightedPiece piece;
    int count = 1;
    std::vector<Piece> parts;
    double room = 0;  // How much of the piece's weight fits into its parts' bins.

    bool HasBin(int bin) const { return std::ranges::count(parts, bin, &Piece::bin) > 0; }
    // Returns the weight by which each part would overfill its bin if `room` grew by `more_room`.
    double Excess(double more_room) const { return (piece.weight - room - more_room) / count; }
    double part_weight() const { return piece.weight / count; }
  };

  int bins() const { return static_cast<int>(slowdowns_.size()); }
  double Weight(int head, GroupRange groups) const;
  int64_t GroupsThatFit(const WeightedPiece& piece, double room) const;
  bool Fill(int cap, double deadline, std::vector<Piece>& assigned) const;
  std::vector<Piece> Assign(std::vector<Split> splits, int cap, bool whole_first) const;
  void SwapBins(std::span<Split> splits) const;
  void MoveSplitPoints(std::span<Piece> parts, std::vector<double>& loads) const;

  const CostModel& model_;
  const BlockLoad& block_;
  std::span<const double> slowdowns_;
  double fetch_seconds_;
  std::vector<double> placed_;         // The weight that each bin starts with.
  std::vector<WeightedPiece> pieces_;  // Lightest first.
  double even_deadline_ = 0;  // The time at which all bins would finish if splitting were free.
};

// Returns the combined speed of bins with these slowdowns, which is the sum of 1 / slowdown.
double TotalSpeed(std::span<const double> slowdowns);

}  // namespace dsv::layout
