#include "coordinator/cluster/cluster.h"

#include <algorithm>
#include <tuple>

#include "absl/container/flat_hash_map.h"
#include "common/system/log.h"
#include "common/system/status_macros.h"
#include "coordinator/scheduling/zones.h"
#include "coordinator/store/job_record.h"

namespace dsv::coordinator {
namespace {

// If two readings of the clock are further apart than this, the coordinator itself was stalled.
constexpr absl::Duration kStall = absl::Seconds(1);
constexpr absl::Duration kExpiryInterval = absl::Seconds(1);
// Ended jobs are deleted by age. A wrong wall clock could delete them early, so the clock is
// trusted only after it has run for kEvenClockTime without a jump of kClockJump.
constexpr absl::Duration kClockJump = absl::Minutes(1);
constexpr absl::Duration kEvenClockTime = absl::Hours(1);
// At most this many jobs are deleted at a time, so that a backlog does not delay other work.
constexpr int64_t kMaxExpiredJobs = 8;

}  // namespace

Cluster::Cluster(ClusterOptions options, Store& store, absl::Time now, absl::Time wall)
    : options_(std::move(options)),
      context_{.store = store, .links = options_.links, .now = now, .wall = wall},
      membership_(store, options_.lease, now) {
  context_.has_other_workers = [this](const JobRecord& record) {
    return HasOtherWorkers(membership_, record);
  };
  for (JobRecord& record : store.OpenJobs()) {
    last_queue_position_ = std::max(last_queue_position_, record.queue_position());
    Reserve(jobs_.Add(std::move(record), context_));
  }
  PostponeExpiry();
}

void Cluster::SetTime(absl::Time now, absl::Time wall) {
  if (now - context_.now > kStall) membership_.RenewAll(now);
  const absl::Duration jump = (wall - context_.wall) - (now - context_.now);
  context_.now = now;
  context_.wall = wall;
  if (absl::AbsDuration(jump) > kClockJump) PostponeExpiry();
}

absl::StatusOr<Cluster::Orders> Cluster::Commit() {
  ExpireWorkers();
  SetAsideExcluded();
  ExpireEndedJobs();
  AdvanceJobs();
  if (std::exchange(reschedule_, false)) Reschedule();
  for (WorkerOrder& order : std::exchange(context_.orders, {})) {
    if (Member* member = membership_.Find(order.worker_id)) Send(*member, std::move(order.message));
  }
  membership_.Save();
  DSV_RETURN_IF_ERROR(context_.store.Commit());
  return std::exchange(unsent_, {});
}

void Cluster::RecordDecision(const PlanTask& task, absl::StatusOr<planner::Decision> decision) {
  if (Job* const job = jobs_.Find(task.job_id))
    job->RecordDecision(task.attempt, std::move(decision));
}

void Cluster::RecordFolderResult(const FolderResult& result) {
  Job* const job = jobs_.Find(result.job_id);
  if (job == nullptr || HasEnded(job->state())) return;
  job->RecordFolderResult(result);
  if (HasEnded(job->state())) job->Save();
}

void Cluster::PostponeExpiry() {
  expire_jobs_at_ = context_.now + std::min(options_.keep_ended, kEvenClockTime);
}

void Cluster::ExpireEndedJobs() {
  if (context_.now < expire_jobs_at_ || options_.keep_ended == absl::ZeroDuration()) return;
  expire_jobs_at_ = context_.now + kExpiryInterval;
  for (const JobRecord& record :
       context_.store.JobsEndedBefore(context_.wall - options_.keep_ended, kMaxExpiredJobs)) {
    LogInfo("job expired", {{"job", record.job().job_id()}});
    context_.store.DeleteJob(record.job().job_id());
  }
}

void Cluster::AdvanceJobs() {
  jobs_.Advance([this](Job& job) {
    const Job::Change change = job.Advance();
    reschedule_ |= change.demand;
    for (const RankRecord& rank : change.released) {
      Member* const member = membership_.Find(rank.worker_id());
      if (member != nullptr && rank.slot() < std::ssize(member->slots) &&
          member->slots[rank.slot()].job_id == job.id()) {
        member->slots[rank.slot()].job_id.clear();
      }
    }
    job.Save();
  });
}

void Cluster::Reserve(const Job& job) {
  const auto& ranks = job.record().attempt().ranks();
  for (int rank = 0; rank < ranks.size(); ++rank) {
    Member* const member = membership_.Find(ranks[rank].worker_id());
    // A worker may have come back with fewer slots while the attempt was ending.
    if (member == nullptr || ranks[rank].slot() >= std::ssize(member->slots)) continue;
    member->slots[ranks[rank].slot()].job_id = job.id();
    member->slots[ranks[rank].slot()].rank = rank;
  }
}

void Cluster::Reschedule() {
  std::vector<Member*> members;
  std::vector<Node> nodes;
  absl::flat_hash_map<std::string, std::vector<int>> nodes_of_job;
  int of_other_releases = 0;
  for (auto& [worker_id, member] : membership_.members()) {
    of_other_releases += member.state() == v1::WORKER_STATE_READY && !member.has_our_release();
    if (!member.takes_ranks()) continue;
    for (const SlotUse& slot : member.slots) {
      if (!slot.job_id.empty()) nodes_of_job[slot.job_id].push_back(static_cast<int>(nodes.size()));
    }
    members.push_back(&member);
    nodes.push_back(member.AsNode());
  }

  const v1::DeviceKind default_device = DefaultDevice(membership_.hardware());
  Zones zones(members, nodes);
  std::vector<Job*> queue;
  std::vector<Demand> demands;
  queue.reserve(jobs_.queue().size());
  demands.reserve(jobs_.queue().size());
  for (const auto& [precedence, wanted] : jobs_.queue()) {
    Job& job = *queue.emplace_back(std::get<Job*>(precedence));
    Demand& demand = demands.emplace_back(wanted);
    if (demand.kind == v1::DEVICE_KIND_UNSPECIFIED && default_device != demand.kind) {
      job.ChooseDevice(default_device);
      jobs_.Wake(job);
      demand = job.MakeDemand();
    }
    if (demand.ranks > 0) demand.nodes = std::move(nodes_of_job[job.id()]);
    zones.Restrict(job.record(), demand);
    if (const auto limit = options_.max_gpus.find(job.record().job().owner());
        limit != options_.max_gpus.end()) {
      demand.quota = {.user = limit->first, .slots = limit->second};
    }
  }

  const Schedule schedule = MakeSchedule(nodes, demands);
  for (const auto& [index, placed] : schedule.starts) {
    std::vector<Member*> hosts;
    hosts.reserve(placed.size());
    for (const int node : placed) hosts.push_back(members[node]);
    Launch(*queue[index], hosts);
  }
  for (const auto& [index, for_index] : schedule.preemptions) {
    queue[index]->Requeue("preempted by job " + queue[for_index]->id());
    ++context_.totals.preemptions;
  }
  for (const int index : schedule.growths) queue[index]->Requeue("restarting on more ranks");
  for (auto [index, wait] : schedule.waits) {
    wait.workers_of_other_releases = of_other_releases;
    if (queue[index]->SetWait(wait)) jobs_.Wake(*queue[index]);
  }
  AdvanceJobs();
}

void Cluster::Launch(Job& job, const std::vector<Member*>& members) {
  AttemptRecord attempt;
  attempt.set_store_host(members.front()->record.worker().address());
  for (Member* const member : members) {
    const auto slot = std::ranges::find_if(member->slots, &SlotUse::free);
    slot->job_id = job.id();
    slot->rank = attempt.ranks_size();
    RankRecord& rank = *attempt.add_ranks();
    rank.set_worker_id(member->id());
    rank.set_slot(static_cast<int>(slot - member->slots.begin()));
    rank.set_host_name(member->record.host_name());
    rank.set_memory_bytes(member->record.worker().slots(rank.slot()).memory_bytes());
  }
  job.Launch(std::move(attempt));
  jobs_.Wake(job);
}

}  // namespace dsv::coordinator
