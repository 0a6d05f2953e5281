#include "attention/layout/timeline.h"

#include <algorithm>
#include <vector>

namespace dsv::layout {

double PassSeconds(std::span<const RoundTransfers> rounds, std::span<const double> compute_seconds,
                   double share, bool reversed) {
  const size_t ranks = compute_seconds.size() / rounds.size();
  double links_free = 0;
  for (const RoundTransfers& round : rounds) links_free += round.delivery_seconds;
  double arrived = 0;
  std::vector<double> finished(ranks);
  for (size_t turn = 0; turn < rounds.size(); ++turn) {
    const size_t round = reversed ? rounds.size() - 1 - turn : turn;
    arrived += rounds[round].delivery_seconds;
    for (size_t rank = 0; rank < ranks; ++rank) {
      finished[rank] =
          std::max(finished[rank], arrived) + share * compute_seconds[round * ranks + rank];
      links_free = std::max(links_free, finished[rank]);
    }
    links_free += rounds[round].return_seconds;
  }
  return links_free;
}

}  // namespace dsv::layout
