#include "attention/layout/search/fill.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

namespace dsv::layout {
namespace {

// The bisection stops when the deadline is known to this relative precision.
constexpr double kPrecision = 1e-3;

bool Lighter(const Piece& a, const Piece& b) {
  return std::pair(a.weight, a.head) < std::pair(b.weight, b.head);
}

double TotalSpeed(std::span<const double> slowdowns) {
  double speed = 0;
  for (const double slowdown : slowdowns) speed += 1 / slowdown;
  return speed;
}

double EvenDeadline(const std::vector<Piece>& pieces, std::span<const double> slowdowns) {
  double weight = 0;
  for (const Piece& piece : pieces) weight += piece.weight;
  return weight / TotalSpeed(slowdowns);
}

// Returns the index of the lightest run of `count` adjacent pieces that fills `room`, or of the
// heaviest run if none does. All but the last piece of that run then fit whole.
int FirstRunThatFills(const std::vector<Piece>& sorted, int count, double room) {
  double weight = 0;
  for (int i = 0; i < count; ++i) weight += sorted[i].weight;
  int first = 0;
  for (; weight < room && first + count < std::ssize(sorted); ++first) {
    weight += sorted[first + count].weight - sorted[first].weight;
  }
  return first;
}

int64_t GroupsThatFit(const Piece& piece, double room) {
  if (piece.weight <= room) return piece.groups.size();
  if (piece.part_weight >= room) return 0;
  return static_cast<int64_t>(
      std::min<double>((room - piece.part_weight) / piece.group_weight, piece.groups.size() - 1));
}

// Moves work from `sorted` to `shares`. Returns false if work is left over at `deadline`.
bool Fill(std::vector<Piece>& sorted, std::span<const double> slowdowns, int cap, double deadline,
          std::vector<Share>& shares) {
  for (int bin = 0; bin < std::ssize(slowdowns) && !sorted.empty(); ++bin) {
    double room = deadline / slowdowns[bin];
    const int count = std::min<int>(cap, sorted.size());
    auto next = sorted.begin() + FirstRunThatFills(sorted, count, room);
    for (int i = 0; i < count; ++i) {
      const int64_t taken = GroupsThatFit(*next, room);
      if (taken == 0) break;
      Piece rest = *next;
      shares.push_back({rest.head, {rest.groups.begin, rest.groups.begin + taken}, bin});
      room -= rest.weight;
      next = sorted.erase(next);
      if (taken < rest.groups.size()) {
        rest.groups.begin += taken;
        rest.weight = rest.part_weight + rest.groups.size() * rest.group_weight + rest.end_weight;
        sorted.insert(std::ranges::upper_bound(sorted, rest, Lighter), rest);
        break;
      }
    }
  }
  return sorted.empty();
}

}  // namespace

Caps CapsFor(int pieces, std::span<const double> slowdowns) {
  const int bins = static_cast<int>(slowdowns.size());
  // A fast bin among slow ones needs room for more than an even share of the pieces.
  const double top_share = 1 / std::ranges::min(slowdowns) / TotalSpeed(slowdowns);
  return {(pieces + bins - 1) / bins, static_cast<int>(std::ceil((pieces - 1) * top_share)) + 1};
}

std::vector<Share> FillInTurn(std::vector<Piece> pieces, std::span<const double> slowdowns,
                              int cap) {
  std::ranges::sort(pieces, Lighter);
  std::vector<Piece> left;
  std::vector<Share> tried;
  std::vector<Share> best;
  const auto meets = [&](double deadline) {
    left = pieces;
    tried.clear();
    if (!Fill(left, slowdowns, cap, deadline, tried)) return false;
    best.swap(tried);
    return true;
  };
  double missed = EvenDeadline(pieces, slowdowns);
  // Rounding must not cost a bin its last group when the work divides exactly.
  double met = missed * (1 + 1e-9);
  for (double slack = 1.0 / 64; !meets(met); slack *= 2)
    missed = std::exchange(met, met * (1 + slack));
  while (met > missed * (1 + kPrecision)) {
    const double middle = (missed + met) / 2;
    (meets(middle) ? met : missed) = middle;
  }
  return best;
}

std::vector<Share> DealWhole(std::vector<Piece> pieces, std::span<const double> slowdowns) {
  std::sort(pieces.rbegin(), pieces.rend(), Lighter);
  std::vector<double> loads(slowdowns.size());
  std::vector<Share> shares;
  for (const Piece& piece : pieces) {
    const auto finish = [&](int bin) { return (loads[bin] + piece.weight) * slowdowns[bin]; };
    int soonest = 0;
    for (int bin = 1; bin < std::ssize(loads); ++bin) {
      if (finish(bin) < finish(soonest)) soonest = bin;
    }
    loads[soonest] += piece.weight;
    shares.push_back({piece.head, piece.groups, soonest});
  }
  return shares;
}

std::vector<Share> SpreadHeaviest(std::vector<Piece> pieces, std::span<const double> slowdowns) {
  if (pieces.empty()) return {};
  std::ranges::sort(pieces, Lighter);
  const double deadline = EvenDeadline(pieces, slowdowns);
  const int bins = static_cast<int>(slowdowns.size());
  std::vector<double> rooms(bins);
  std::vector<Share> shares;
  size_t whole = pieces.size();
  // Spreads one more of the heaviest pieces on each try, until the others fit whole.
  for (bool fit = false; !fit;) {
    --whole;
    shares.clear();
    for (int bin = 0; bin < bins; ++bin) rooms[bin] = deadline / slowdowns[bin];
    fit = true;
    for (size_t index = whole; fit && index-- > 0;) {
      const auto room = std::ranges::max_element(rooms);
      shares.push_back(
          {pieces[index].head, pieces[index].groups, static_cast<int>(room - rooms.begin())});
      fit = (*room -= pieces[index].weight) >= 0;
    }
  }

  const double all_room = std::accumulate(rooms.begin(), rooms.end(), 0.0);
  for (const Piece& piece : std::span(pieces).subspan(whole)) {
    double room_so_far = 0;
    int64_t begin = piece.groups.begin;
    for (int bin = 0; bin < bins; ++bin) {
      room_so_far += rooms[bin];
      const int64_t end =
          piece.groups.begin +
          GroupAt(room_so_far < all_room ? room_so_far / all_room : 1, piece.groups.size());
      if (end > begin) shares.push_back({piece.head, {std::exchange(begin, end), end}, bin});
    }
  }
  return shares;
}

}  // namespace dsv::layout
