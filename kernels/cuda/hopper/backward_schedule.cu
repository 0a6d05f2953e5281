// Cuts the backward pass's lists of keys into pieces, one for each thread block. It uses guided
// self-scheduling: no block may take more than one multiprocessor's share of the remaining work.

#include <algorithm>

#include "kernels/cuda/attention.h"

namespace dsv::kernels::cuda::hopper {
namespace {

constexpr int kMaxHalvings = 3;
// The fewest list entries in a piece. Every piece must load the queries and add their gradient,
// which costs about as much as 150 entries.
constexpr int kShortestPiece = 768;

// Appends the next `count` lists. If `stretches` is full, they are cut like the previous lists.
void Append(BackwardSchedule& schedule, int first_list, int count, int halvings) {
  int& stretches = schedule.stretch_count;
  if (stretches == 0 || (schedule.stretches[stretches - 1].halvings != halvings &&
                         stretches < BackwardSchedule::kMaxStretches)) {
    schedule.stretches[stretches++] = {schedule.blocks, first_list, schedule.cut_lists, halvings};
  }
  halvings = schedule.stretches[stretches - 1].halvings;
  schedule.blocks += count << halvings;
  if (halvings > 0) schedule.cut_lists += count;
}

}  // namespace

BackwardSchedule ScheduleBackward(const AttentionProblem& problem) {
  const int per_head = problem.batch * SlicesPerHead(problem);
  int64_t entries_left = 0;
  for (int head = 0; head < problem.heads; ++head) {
    entries_left += int64_t{per_head} * problem.lists.stride[head];
  }

  BackwardSchedule schedule{};
  for (int rank = 0; rank < problem.heads; ++rank) {
    const int64_t length = problem.lists.stride[problem.heads_longest_first[rank]];
    for (int halvings = 0, done = 0; done < per_head; ++halvings) {
      int64_t count = per_head - done;
      if (halvings < kMaxHalvings && (length >> (halvings + 1)) >= kShortestPiece) {
        const int64_t spare = entries_left - (length >> halvings) * problem.multiprocessors;
        count = spare < 0 ? 0 : std::min(count, spare / length + 1);
      }
      if (count > 0) Append(schedule, rank * per_head + done, count, halvings);
      done += count;
      entries_left -= count * length;
    }
  }
  return schedule;
}

}  // namespace dsv::kernels::cuda::hopper
