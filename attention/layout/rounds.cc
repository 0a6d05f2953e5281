#include "attention/layout/rounds.h"

#include <algorithm>
#include <numeric>

#include "attention/layout/defaults.h"

namespace dsv::layout {
namespace {

constexpr int kNone = -1;

// Heads that a rank could run in one kernel call. `next` is the index of the rank's next Call.
struct Call {
  GroupRange queries;
  bool dense = false;
  bool selective = false;
  int next = kNone;
  int heads = 0;
  int first_round = 0;
  int chunks = 0;
};

}  // namespace

std::vector<int> RoundsOf(const CostModel& model, const BlockLoad& block,
                          const BlockLayout& items) {
  std::vector<int> densest_first(block.size());
  std::iota(densest_first.begin(), densest_first.end(), 0);
  std::ranges::sort(densest_first, {}, [&](int head) {
    return std::pair(block[head].dense ? -2 : -block[head].density, head);
  });

  std::vector<Call> calls;
  calls.reserve(items.size());  // The loop below holds pointers into `calls`.
  std::vector<int> first_call(model.ranks(), kNone);
  std::vector<int> call_of(items.size(), kNone);
  // Until the last loop, `rounds` holds each item's index within the item's Call.
  std::vector<int> rounds(items.size());
  for (const int head : densest_first) {
    for (const WorkItem& item : std::ranges::equal_range(items, head, {}, &WorkItem::head)) {
      const bool dense = block[head].dense;
      const Call own = {model.groups().Of(item), dense, model.IsSelective(block[head], item)};
      if (own.queries.size() == 0) continue;
      int* link = &first_call[item.rank];
      while (*link != kNone &&
             (calls[*link].queries != own.queries || calls[*link].dense != dense ||
              calls[*link].selective != own.selective)) {
        link = &calls[*link].next;
      }
      if (*link == kNone) {
        *link = static_cast<int>(calls.size());
        calls.push_back(own);
      }
      call_of[&item - items.data()] = *link;
      rounds[&item - items.data()] = calls[*link].heads++;
    }
  }

  for (const int first : first_call) {
    int round = 0;
    for (int index = first; index != kNone; index = calls[index].next) {
      Call& call = calls[index];
      const int64_t queries = model.groups().Tokens(call.queries).size();
      call.first_round = round;
      round += call.chunks = static_cast<int>(ChunkCount(call.heads, queries));
    }
  }
  for (size_t i = 0; i < items.size(); ++i) {
    if (call_of[i] == kNone) continue;
    const Call& call = calls[call_of[i]];
    rounds[i] = call.first_round + ((rounds[i] + 1) * call.chunks - 1) / call.heads;
  }
  return rounds;
}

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
