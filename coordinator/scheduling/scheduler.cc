#include "coordinator/scheduling/scheduler.h"

#include <algorithm>
#include <map>

namespace dsv::coordinator {
namespace {

using Phase = Demand::Phase;

// Counts the slots that have the same device kind, memory and zone. Most decisions need only these
// totals, so scheduling a long queue is cheap however many nodes there are.
struct Pool {
  v1::DeviceKind kind;
  int64_t memory_bytes;
  int zone;
  bool allows_programs;
  int slots = 0;
  int free = 0;     // Free, and not reserved for a job that is earlier in the queue.
  int freeing = 0;  // Used by jobs that are stopping, and not reserved either.
  int behind = 0;   // Used by running jobs that are later in the queue than the current job.

  bool Suits(const Demand& job) const {
    return kind == job.kind && (memory_bytes == 0 || memory_bytes >= job.rank_memory_bytes) &&
           (allows_programs || !job.is_program) &&
           !std::ranges::binary_search(job.avoided_zones, zone);
  }
};

class Scheduler {
 public:
  Scheduler(const std::vector<Node>& nodes, const std::vector<Demand>& jobs)
      : nodes_(nodes), jobs_(jobs), preempted_(jobs.size()) {
    for (const Node& node : nodes) {
      auto pool = std::ranges::find_if(pools_, [&](const Pool& candidate) {
        return candidate.kind == node.kind && candidate.memory_bytes == node.slot_memory_bytes &&
               candidate.zone == node.zone && candidate.allows_programs == node.allows_programs;
      });
      if (pool == pools_.end()) {
        pool = pools_.insert(pool,
                             {node.kind, node.slot_memory_bytes, node.zone, node.allows_programs});
      }
      pool->slots += node.slots;
      pool->free += node.free_slots;
      pool_of_node_.push_back(static_cast<int>(pool - pools_.begin()));
    }
    for (const Demand& job : jobs) {
      Add(job, job.phase == Phase::kRunning ? &Pool::behind : &Pool::freeing, 1);
      Charge(job, job.ranks);
    }
  }

  Schedule Run() {
    for (int index = 0; index < std::ssize(jobs_); ++index) {
      const Demand& job = jobs_[index];
      if (job.phase == Phase::kWaiting && MostRanks(job) < job.min_ranks) {
        schedule_.waits.push_back({index, {Wait::Cause::kQuota, job.quota->slots}});
      } else if (job.phase == Phase::kWaiting) {
        job.one_rank_a_node ? Spread(index) : Admit(index);
      } else if (job.phase == Phase::kRunning && !preempted_[index]) {
        Add(job, &Pool::behind, -1);
      } else if (job.phase != Phase::kLeaving && Obtainable(job) >= job.min_ranks) {
        Promise(job, MostRanks(job));
      }
    }
    for (int index = 0; index < std::ssize(jobs_); ++index) ConsiderGrowth(index);
    return std::move(schedule_);
  }

 private:
  Pool& PoolOf(int node) { return pools_[pool_of_node_[node]]; }

  void Add(const Demand& holder, int Pool::* count, int change) {
    for (const int node : holder.nodes) PoolOf(node).*count += change;
  }

  int Total(const Demand& job, int Pool::* count) const {
    int total = 0;
    for (const Pool& pool : pools_) total += pool.Suits(job) ? pool.*count : 0;
    return total;
  }

  int Obtainable(const Demand& job) const {
    return Total(job, &Pool::free) + Total(job, &Pool::freeing);
  }

  void Charge(const Demand& job, int slots) {
    if (job.quota) charged_[{job.quota->user, job.kind}] += slots;
  }

  // Returns the most ranks that the job can use within what is left of its owner's quota.
  int MostRanks(const Demand& job) const {
    if (!job.quota) return job.max_ranks;
    const int others = charged_.at({job.quota->user, job.kind}) - job.ranks;
    return std::clamp(job.quota->slots - others, 0, job.max_ranks);
  }

  int RanksOn(const Demand& job, int slots) const {
    return std::min(MostRanks(job), slots) / job.rank_multiple * job.rank_multiple;
  }

  // Reserves up to `slots` slots for the job. It prefers slots that are still being freed, so that
  // later jobs can use the free ones.
  void Promise(const Demand& job, int slots) {
    for (const auto count : {&Pool::freeing, &Pool::free}) {
      for (Pool& pool : pools_) {
        const int taken = pool.Suits(job) ? std::min(slots, pool.*count) : 0;
        pool.*count -= taken;
        slots -= taken;
      }
    }
  }

  void Admit(int index) {
    const Demand& job = jobs_[index];
    if (const int free = Total(job, &Pool::free); free >= job.min_ranks) {
      schedule_.starts.push_back({index, Place(job, RanksOn(job, free))});
      Charge(job, static_cast<int>(schedule_.starts.back().nodes.size()));
    } else if (const int slots = Total(job, &Pool::slots); slots < job.min_ranks) {
      schedule_.waits.push_back({index, {Wait::Cause::kTooFewSlots, slots}});
    } else if (Obtainable(job) + Total(job, &Pool::behind) < job.min_ranks) {
      schedule_.waits.push_back({index, {Wait::Cause::kBusy}});
    } else {
      Preempt(index, job.min_ranks - Obtainable(job));
      Promise(job, job.min_ranks);
      Charge(job, job.min_ranks);
      schedule_.waits.push_back({index, {Wait::Cause::kFreeing}});
    }
  }

  void Spread(int index) {
    const Demand& job = jobs_[index];
    std::vector<int> placed;
    for (int node = 0; node < std::ssize(nodes_) && std::ssize(placed) < MostRanks(job); ++node) {
      if (!PoolOf(node).Suits(job) || nodes_[node].free_slots == 0 || PoolOf(node).free == 0)
        continue;
      placed.push_back(node);
      --PoolOf(node).free;
    }
    if (std::ssize(placed) < job.max_ranks) {
      for (const int node : placed) ++PoolOf(node).free;
      schedule_.waits.push_back(
          {index, {Wait::Cause::kTooFewSlots, static_cast<int>(placed.size())}});
      return;
    }
    for (const int node : placed) --nodes_[node].free_slots;
    Charge(job, job.max_ranks);
    schedule_.starts.push_back({index, std::move(placed)});
  }

  // Preempts jobs from the back of the queue until `needed` slots will be free. A second pass
  // spares any of those jobs whose slots turn out not to be needed.
  void Preempt(int index, int needed) {
    std::vector<std::pair<int, int>> victims;  // Each job's index, and the slots that it frees.
    for (int other = static_cast<int>(jobs_.size()) - 1; needed > 0 && other > index; --other) {
      if (jobs_[other].phase != Phase::kRunning || preempted_[other]) continue;
      const auto gives = static_cast<int>(std::ranges::count_if(
          jobs_[other].nodes, [&](int node) { return PoolOf(node).Suits(jobs_[index]); }));
      victims.emplace_back(other, gives);
      needed -= gives;
    }
    std::ranges::reverse(victims);
    for (const auto& [victim, gives] : victims) {
      if (needed + gives <= 0) {
        needed += gives;
        continue;
      }
      preempted_[victim] = true;
      Add(jobs_[victim], &Pool::behind, -1);
      Add(jobs_[victim], &Pool::freeing, 1);
      schedule_.preemptions.push_back({victim, index});
    }
  }

  // Puts each context-parallel group on as few nodes as possible. It takes the nodes with the most
  // room until the remaining ranks fit on one node. It then takes the tightest fit, which keeps
  // whole nodes for later groups. A tensor-parallel group is divided only if no node has room for
  // it.
  std::vector<int> Place(const Demand& job, int ranks) {
    int unit = job.tensor_ranks;
    const auto room = [&](int node) {
      if (!PoolOf(node).Suits(job)) return 0;
      return std::min(nodes_[node].free_slots, PoolOf(node).free) / unit * unit;
    };
    const int group_ranks = ranks / job.groups;
    std::vector<int> placed;
    while (std::ssize(placed) < ranks) {
      const int wanted = group_ranks - static_cast<int>(placed.size()) % group_ranks;
      int best = 0;
      for (int node = 1; node < std::ssize(nodes_); ++node) {
        const bool better = room(best) < wanted ? room(node) > room(best)
                                                : room(node) >= wanted && room(node) < room(best);
        if (better) best = node;
      }
      const int taken = std::min(wanted, room(best));
      if (taken == 0) unit = 1;
      placed.insert(placed.end(), taken, best);
      nodes_[best].free_slots -= taken;
      PoolOf(best).free -= taken;
    }
    return placed;
  }

  void ConsiderGrowth(int index) {
    const Demand& job = jobs_[index];
    if (job.phase != Phase::kRunning || !job.may_grow || preempted_[index]) return;
    const int held = static_cast<int>(job.nodes.size());
    const int ranks = RanksOn(job, held + Total(job, &Pool::free));
    if (ranks <= job.ranks) return;
    Add(job, &Pool::freeing, 1);
    Promise(job, ranks);
    Charge(job, ranks - job.ranks);
    schedule_.growths.push_back(index);
  }

  std::vector<Node> nodes_;
  const std::vector<Demand>& jobs_;
  std::vector<Pool> pools_;
  std::vector<int> pool_of_node_;
  std::vector<bool> preempted_;
  // The number of slots that each user with a quota is using or has reserved.
  std::map<std::pair<std::string_view, v1::DeviceKind>, int> charged_;
  Schedule schedule_;
};

}  // namespace

Schedule MakeSchedule(const std::vector<Node>& nodes, const std::vector<Demand>& jobs) {
  return Scheduler(nodes, jobs).Run();
}

}  // namespace dsv::coordinator
