// Packs the heads of a block into bins, where a bin is a node or a rank. Heads may be cut between
// query groups so that all bins finish at the same time.

#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "attention/layout/cost_model.h"

namespace dsv::layout {

// A range of one head's query groups, and the bin that it is assigned to.
struct Piece {
  int head = 0;
  GroupRange groups;
  int bin = 0;

  bool operator==(const Piece&) const = default;
};

// A cap is a limit on the number of pieces in one bin. It matters because a bin must fetch the keys
// and values of every head that it has a piece of, and because all ranks go through as many rounds
// (see ../rounds.h) as the one with the most pieces. With P pieces and N equal bins, `least` is
// ceil(P / N), the lowest cap that holds them all. `most` is ceil((P + N - 1) / N), which always
// lets the work be divided evenly.
struct Caps {
  int least;
  int most;
};

// Offers several ways to assign the same pieces to the same bins. Each returns pieces that cover
// the given ones, with their bins set.
class Packer {
 public:
  // `fetch_seconds` is the time that a bin needs to fetch all of one head's keys, or all of its
  // queries. A piece needs all the keys but only a fraction f of the queries, so its weight is its
  // compute time plus (1 + f) * `fetch_seconds`. A bin's time is its entry in `slowdowns` times the
  // weight that it is given, which starts as that of the pieces `placed` there. `model`, `block`
  // and `slowdowns` must outlive the packer.
  Packer(const CostModel& model, const BlockLoad& block, std::span<const Piece> pieces,
         std::span<const double> slowdowns, double fetch_seconds,
         std::span<const Piece> placed = {});

  Caps UsefulCaps() const;

  // Fills one bin after another with at most `cap` pieces, up to a common deadline, and bisects for
  // the earliest deadline that leaves no work over. Each bin cuts at most one piece.
  std::vector<Piece> FillInTurn(int cap) const;

  // Cuts the heaviest pieces into equal parts, until there are `cap` for each bin. It deals them
  // out, heaviest first, to the bins that would finish them soonest, and then moves the cuts so
  // that the bins finish together. With `whole_first`, the pieces that are not cut are dealt before
  // the rest.
  std::vector<Piece> CutAndDeal(int cap, bool whole_first) const;

  // Deals the pieces out in the same way, but cuts none and has no cap.
  std::vector<Piece> DealWhole() const { return CutAndDeal(0, /*whole_first=*/true); }

  // Deals the pieces whole, and then moves a slice from the slowest bin to the fastest for as long
  // as that helps. It makes few cuts if whole pieces are nearly balanced.
  std::vector<Piece> DealAndTrim() const;

  // Deals the lighter pieces whole, and spreads the heaviest over the room that is left in all
  // bins. Every bin then starts on heavy work, which hides the transfers for its light work.
  std::vector<Piece> SpreadHeaviest() const;

 private:
  struct Weighed {
    double weight;
    int head;
    GroupRange groups;

    bool operator<(const Weighed& other) const {
      return weight != other.weight ? weight < other.weight : head < other.head;
    }
  };

  // A piece that is to be cut into `count` parts.
  struct Cut {
    Weighed piece;
    int count = 1;
    std::vector<Piece> parts;
    double room = 0;  // The weight that the parts' bins can take from it.

    bool HasBin(int bin) const { return std::ranges::count(parts, bin, &Piece::bin) > 0; }
    // Returns how much too heavy each part would be if there were `more_room`.
    double Excess(double more_room) const { return (piece.weight - room - more_room) / count; }
    double part_weight() const { return piece.weight / count; }
  };

  int bins() const { return static_cast<int>(slowdowns_.size()); }
  double Weight(int head, GroupRange groups) const;
  int64_t GroupsThatFit(const Weighed& piece, double room) const;
  bool Fill(int cap, double deadline, std::vector<Piece>& assigned) const;
  std::vector<Piece> Deal(std::vector<Cut> cuts, int cap, bool whole_first) const;
  void TradeBins(std::span<Cut> cuts) const;
  void MoveCuts(std::span<Piece> parts, std::vector<double>& loads) const;

  const CostModel& model_;
  const BlockLoad& block_;
  std::span<const double> slowdowns_;
  double fetch_seconds_;
  std::vector<double> placed_;   // The weight that each bin starts with.
  std::vector<Weighed> pieces_;  // Lightest first.
  double even_deadline_ = 0;     // When all bins would finish if cutting cost nothing.
};

// Returns the combined speed of bins with these slowdowns. A bin whose slowdown is 1 has a speed of
// 1.
double TotalSpeed(std::span<const double> slowdowns);

}  // namespace dsv::layout
