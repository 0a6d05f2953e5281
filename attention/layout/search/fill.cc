#include "attention/layout/search/fill.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <ranges>
#include <tuple>
#include <utility>

namespace dsv::layout {
namespace {

// The number of rebalancing passes. One is too few, since balancing a piece can unbalance others.
constexpr int kSweeps = 3;

}  // namespace

double TotalSpeed(std::span<const double> slowdowns) {
  double speed = 0;
  for (const double slowdown : slowdowns) speed += 1 / slowdown;
  return speed;
}

Packer::Packer(const CostModel& model, const BlockLoad& block, std::span<const Piece> pieces,
               std::span<const double> slowdowns, double fetch_seconds,
               std::span<const Piece> placed)
    : model_(model),
      block_(block),
      slowdowns_(slowdowns),
      fetch_seconds_(fetch_seconds),
      placed_(slowdowns.size()) {
  for (const Piece& piece : placed) placed_[piece.bin] += Weight(piece.head, piece.groups);
  even_deadline_ = std::reduce(placed_.begin(), placed_.end());
  for (const Piece& piece : pieces) {
    even_deadline_ +=
        pieces_.emplace_back(Weight(piece.head, piece.groups), piece.head, piece.groups).weight;
  }
  even_deadline_ /= TotalSpeed(slowdowns);
  std::sort(pieces_.begin(), pieces_.end());
}

double Packer::Weight(int head, GroupRange groups) const {
  if (groups.size() == 0) return 0;
  const double queries = static_cast<double>(groups.size()) / model_.groups().count();
  return model_.RangeSeconds(block_[head], groups) + fetch_seconds_ * (1 + queries);
}

// Returns the largest number of the piece's leading query groups whose weight is at most `room`.
// Weight is almost linear in the number of groups, so interpolation search is quick.
int64_t Packer::GroupsThatFit(const WeightedPiece& piece, double room) const {
  if (room <= 0) return 0;
  if (piece.weight <= room) return piece.groups.size();
  struct Try {
    int64_t groups;
    double weight;
  } fits = {0, 0}, over = {piece.groups.size(), piece.weight};
  while (over.groups - fits.groups > 1) {
    const int64_t gap = over.groups - fits.groups;
    const auto guess =
        static_cast<int64_t>(gap * (room - fits.weight) / (over.weight - fits.weight));
    const int64_t groups = fits.groups + std::clamp<int64_t>(guess, 1, gap - 1);
    const double weight = Weight(piece.head, {piece.groups.begin, piece.groups.begin + groups});
    (weight <= room ? fits : over) = {groups, weight};
  }
  return fits.groups;
}

// Fills each bin in turn so that it finishes by `deadline`. Returns false if work is left over.
bool Packer::Fill(int cap, double deadline, std::vector<Piece>& assigned) const {
  std::vector<WeightedPiece> left = pieces_;
  for (int bin = 0; bin < bins() && !left.empty(); ++bin) {
    double room = deadline / slowdowns_[bin] - placed_[bin];
    // `left` is sorted by weight. The bin gets the first window of `count` adjacent pieces whose
    // weight fills the bin, or else the last window. Only the bin's last piece may be split.
    const int count = std::min<int>(cap, left.size());
    auto next = left.begin();
    double weight = 0;
    for (int i = 0; i < count; ++i) weight += next[i].weight;
    for (; weight < room && next + count != left.end(); ++next) {
      weight += next[count].weight - next->weight;
    }
    for (int i = 0; i < count; ++i) {
      const WeightedPiece piece = *next;
      const int64_t split = piece.groups.begin + GroupsThatFit(piece, room);
      if (split == piece.groups.begin) break;
      assigned.push_back({piece.head, {piece.groups.begin, split}, bin});
      room -= piece.weight;
      next = left.erase(next);
      if (split == piece.groups.end) continue;
      const GroupRange groups = {split, piece.groups.end};
      const WeightedPiece rest = {Weight(piece.head, groups), piece.head, groups};
      left.insert(std::upper_bound(left.begin(), left.end(), rest), rest);
      break;
    }
  }
  return left.empty();
}

Caps Packer::UsefulCaps() const {
  const int pieces = static_cast<int>(pieces_.size());
  // A bin that is faster than the others must be allowed proportionally more pieces.
  const double top_share = 1 / std::ranges::min(slowdowns_) / TotalSpeed(slowdowns_);
  return {(pieces + bins() - 1) / bins(),
          static_cast<int>(std::ceil((pieces - 1) * top_share)) + 1};
}

std::vector<Piece> Packer::FillInTurn(int cap) const {
  constexpr double kPrecision = 1e-3;
  std::vector<Piece> tried;
  std::vector<Piece> best;
  const auto meets = [&](double deadline) {
    tried.clear();
    if (!Fill(cap, deadline, tried)) return false;
    best.swap(tried);
    return true;
  };
  double missed = even_deadline_;
  // The margin of 1e-9 keeps rounding errors from leaving work over when the work divides exactly.
  double met = missed * (1 + 1e-9);
  for (double slack = 1.0 / 64; !meets(met); slack *= 2)
    missed = std::exchange(met, met * (1 + slack));
  while (met > missed * (1 + kPrecision)) {
    const double middle = (missed + met) / 2;
    (meets(middle) ? met : missed) = middle;
  }
  return best;
}

// Swaps bins between the split pieces until each piece's bins have roughly enough spare time for
// the piece. MoveSplitPoints needs this because it shifts work only among bins that share a piece.
void Packer::SwapBins(std::span<Split> splits) const {
  std::vector<double> room(bins());
  std::vector<int> sharers(bins());
  std::vector<std::pair<Split*, Piece*>> parts;
  for (int bin = 0; bin < bins(); ++bin)
    room[bin] = even_deadline_ / slowdowns_[bin] - placed_[bin];
  for (Split& split : splits) {
    if (split.count == 1) {
      room[split.parts[0].bin] -= split.piece.weight;
      continue;
    }
    for (Piece& part : split.parts) {
      ++sharers[part.bin];
      parts.emplace_back(&split, &part);
    }
  }
  const auto room_of = [&](const Piece* part) { return room[part->bin] / sharers[part->bin]; };
  for (const auto& [split, part] : parts) split->room += room_of(part);
  for (int sweep = 0; sweep < kSweeps; ++sweep) {
    for (const auto& [tight, given] : parts) {
      for (const auto& [roomy, taken] : parts) {
        const double gain = room_of(taken) - room_of(given);
        const bool helps = gain > 0 && roomy->Excess(-gain) < tight->Excess(0);
        if (!helps || tight->HasBin(taken->bin) || roomy->HasBin(given->bin)) continue;
        std::swap(given->bin, taken->bin);
        tight->room += gain;
        roomy->room -= gain;
      }
    }
  }
}

// Moves the split points between `parts` (one piece's parts, in order) so that the parts' bins
// finish together. Updates `loads`, each bin's total weight. A part in a full bin becomes empty.
void Packer::MoveSplitPoints(std::span<Piece> parts, std::vector<double>& loads) const {
  double weight_left = 0;
  double speed_left = 0;
  for (const Piece& part : parts) {
    weight_left += loads[part.bin];
    speed_left += 1 / slowdowns_[part.bin];
  }
  GroupRange rest = {parts.front().groups.begin, parts.back().groups.end};
  for (Piece& part : parts) {
    double& load = loads[part.bin] -= Weight(part.head, part.groups);
    const double room = weight_left / speed_left / slowdowns_[part.bin] - load;
    const int64_t size = &part == &parts.back()
                             ? rest.size()
                             : GroupsThatFit({Weight(part.head, rest), part.head, rest}, room);
    part.groups = {rest.begin, rest.begin + size};
    rest.begin += size;
    load += Weight(part.head, part.groups);
    weight_left -= load;
    speed_left -= 1 / slowdowns_[part.bin];
  }
}

std::vector<Piece> Packer::SplitAndAssign(int cap, bool whole_first) const {
  std::vector<Split> splits(pieces_.begin(), pieces_.end());
  const auto gain = [&](const Split& split) {
    return split.count < bins() ? split.part_weight() : 0;
  };
  const int pieces = static_cast<int>(splits.size());
  for (int parts = pieces; parts < std::min(cap, pieces) * bins(); ++parts) {
    ++std::ranges::max_element(splits, {}, gain)->count;
  }
  return Assign(std::move(splits), cap, whole_first);
}

std::vector<Piece> Packer::AssignAndTrim() const {
  constexpr double kLeastGain = 0.01;
  std::vector<Piece> assigned = AssignWhole();
  std::vector<double> loads = placed_;
  for (const Piece& piece : assigned) loads[piece.bin] += Weight(piece.head, piece.groups);
  const auto finish = [&](int bin) { return loads[bin] * slowdowns_[bin]; };
  for (int splits = 1; splits < bins(); ++splits) {
    const auto [fastest, slowest] = std::ranges::minmax(std::views::iota(0, bins()), {}, finish);
    const double before = finish(slowest);
    const auto heaviest = std::ranges::find(assigned, slowest, &Piece::bin);
    if (heaviest == assigned.end()) break;
    const int64_t end = heaviest->groups.end;
    std::array<Piece, 2> parts = {*heaviest, {heaviest->head, {end, end}, fastest}};
    for (int sweep = 0; sweep < kSweeps; ++sweep) MoveSplitPoints(parts, loads);
    if (std::max(finish(slowest), finish(fastest)) > (1 - kLeastGain) * before) break;
    *heaviest = parts[0];
    assigned.push_back(parts[1]);
  }
  std::erase_if(assigned, [](const Piece& piece) { return piece.groups.size() == 0; });
  return assigned;
}

std::vector<Piece> Packer::SpreadHeaviest() const {
  std::vector<Split> splits(pieces_.begin(), pieces_.end());
  for (Split& split : splits) {
    if (&split == &splits.back() || split.piece.weight >= even_deadline_) split.count = bins();
  }
  return Assign(std::move(splits), /*cap=*/0, /*whole_first=*/true);
}

// Splits each piece into Split::count parts, and gives each part to the bin that would finish
// soonest. If `cap` is above 0, a bin that has `cap` pieces is used only when no other bin is left.
std::vector<Piece> Packer::Assign(std::vector<Split> splits, int cap, bool whole_first) const {
  std::ranges::stable_sort(splits, {}, [&](const Split& split) {
    return std::pair(whole_first && split.count > 1, -split.part_weight());
  });

  const QueryGroups& groups = model_.groups();
  std::vector<double> loads = placed_;
  std::vector<int> counts(bins());
  std::vector<int> soonest(bins());
  std::iota(soonest.begin(), soonest.end(), 0);
  for (Split& split : splits) {
    std::ranges::partial_sort(soonest, soonest.begin() + split.count, {}, [&](int bin) {
      return std::tuple(counts[bin] >= cap, (loads[bin] + split.part_weight()) * slowdowns_[bin],
                        bin);
    });
    const auto& [weight, head, whole] = split.piece;
    const double share = groups.ShareOf(whole) / split.count;
    const double first = groups.FractionAt(whole.begin);
    GroupRange range = {whole.begin, whole.begin};
    for (int part = 0; part < split.count; ++part) {
      range = {range.end, groups.GroupAt(first + (part + 1) * share)};
      const int bin = split.parts.emplace_back(head, range, soonest[part]).bin;
      loads[bin] += split.part_weight();
      ++counts[bin];
    }
  }

  const auto can_swap = [&](const Split& split) { return split.count > 1 && split.count < bins(); };
  if (std::ranges::count_if(splits, can_swap) > 1) SwapBins(splits);
  loads = placed_;
  for (Split& split : splits) {
    // Outside attention, lower-numbered bins (ranks or nodes) hold earlier tokens. Giving those
    // bins the earlier parts means that fewer queries must be sent to another bin.
    std::ranges::sort(split.parts | std::views::transform(&Piece::bin));
    for (const Piece& part : split.parts) loads[part.bin] += Weight(part.head, part.groups);
  }
  const int64_t split_pieces = std::ssize(splits) - std::ranges::count(splits, 1, &Split::count);
  for (int sweep = 0; sweep < std::min<int64_t>(kSweeps, split_pieces); ++sweep) {
    for (Split& split : splits) {
      if (split.parts.size() > 1) MoveSplitPoints(split.parts, loads);
      std::erase_if(split.parts, [](const Piece& part) { return part.groups.size() == 0; });
    }
  }
  std::vector<Piece> assigned;
  for (const Split& split : splits)
    assigned.insert(assigned.end(), split.parts.begin(), split.parts.end());
  return assigned;
}

}  // namespace dsv::layout
