#include "worker/data/balance.h"

#include <algorithm>
#include <cstdint>
#include <queue>

namespace dsv::trainer {
namespace {

// The micro-batches of each data-parallel group. InRounds and ByLoad both expect `samples` sorted
// by descending cost, and put at most `most` clips in a micro-batch.
using Shares = std::vector<std::vector<MicroBatch>>;

int64_t DivideRoundingUp(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Each round gives every group one micro-batch of the costliest clips that are left. If clips of
// that size run out, a group takes as many clips of the next size as fit in the same cost.
Shares InRounds(const DataGroups& groups, const std::vector<Sample>& samples, int64_t most) {
  Shares shares(groups.count);
  auto next = samples.begin();
  const auto alike = [&] {
    const auto differs = [&](const Sample& other) { return other.clip.shape != next->clip.shape; };
    const auto end = next + std::min<int64_t>(samples.end() - next, most * groups.count);
    return std::find_if(next, end, differs) - next;
  };
  while (next != samples.end()) {
    const int64_t clips = DivideRoundingUp(alike(), groups.count);
    const double budget = clips * groups.cost(next->clip.shape);
    for (std::vector<MicroBatch>& share : shares) {
      MicroBatch& batch = share.emplace_back();
      for (int64_t left = std::min(most, alike()); left > 0; --left) {
        if ((std::ssize(batch) + 1) * groups.cost(next->clip.shape) > budget) break;
        batch.push_back(*next++);
      }
    }
  }
  return shares;
}

// Each clip goes to the group that has the least work so far.
Shares ByLoad(const DataGroups& groups, const std::vector<Sample>& samples, int64_t most) {
  using Load = std::pair<double, int>;
  std::priority_queue<Load, std::vector<Load>, std::greater<>> loads;
  for (int group = 0; group < groups.count; ++group) loads.emplace(0, group);
  Shares shares(groups.count);
  for (const Sample& sample : samples) {
    const auto [load, group] = loads.top();
    loads.pop();
    loads.emplace(load + groups.cost(sample.clip.shape), group);
    std::vector<MicroBatch>& share = shares[group];
    if (share.empty() || std::ssize(share.back()) == most ||
        share.back()[0].clip.shape != sample.clip.shape) {
      share.emplace_back();
    }
    share.back().push_back(sample);
  }
  size_t passes = 0;
  for (const std::vector<MicroBatch>& share : shares) passes = std::max(passes, share.size());
  for (std::vector<MicroBatch>& share : shares) {
    share.insert(share.begin(), passes - share.size(), MicroBatch());
  }
  return shares;
}

}  // namespace

std::vector<MicroBatch> ShareSamples(const DataGroups& groups, std::vector<Sample> samples) {
  std::ranges::stable_sort(samples, {}, [&](const Sample& sample) {
    return std::pair(-groups.cost(sample.clip.shape), sample.clip.shape);
  });
  // The memory estimate assumes that no micro-batch exceeds an even share of the step's clips.
  const int64_t most = std::min<int64_t>(groups.micro_batch_size,
                                         DivideRoundingUp(std::ssize(samples), groups.count));
  return (groups.share_weights ? InRounds : ByLoad)(groups, samples, most)[groups.own];
}

}  // namespace dsv::trainer
