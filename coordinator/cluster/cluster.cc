// The cluster's dealings with users, and its scheduling.

#include "coordinator/cluster/cluster.h"

#include <algorithm>
#include <tuple>

#include "absl/container/flat_hash_map.h"
#include "absl/random/random.h"
#include "absl/strings/str_cat.h"
#include "common/system/log.h"
#include "common/system/printable.h"
#include "common/system/status_macros.h"
#include "coordinator/scheduling/zones.h"
#include "coordinator/store/job_record.h"

namespace dsv::coordinator {
namespace {

// A longer gap between two readings of the clock means that the coordinator stood still.
constexpr absl::Duration kStall = absl::Seconds(1);
constexpr absl::Duration kExpiryInterval = absl::Seconds(1);
// Ended jobs expire by the wall clock, which is believed only once it has run evenly for a while.
constexpr absl::Duration kClockJump = absl::Minutes(1);
constexpr absl::Duration kEvenClockTime = absl::Hours(1);
// Only this many jobs expire at a time, so that a long backlog delays nothing else.
constexpr int64_t kMaxExpiredJobs = 8;

std::string NameOf(const rpc::User& user) { return user.name.empty() ? "a user" : user.name; }

absl::Status CheckLimits(const v1::JobSpec& spec, const rpc::User& user) {
  if (user.max_priority && spec.scheduling().priority() > *user.max_priority) {
    return absl::PermissionDeniedError(absl::StrCat(
        "scheduling.priority is ", spec.scheduling().priority(), "; allowed for ", user.name,
        ": at most ", *user.max_priority, ", which is their max_priority in the tokens file"));
  }
  if (user.max_gpus && MinRanks(spec) > *user.max_gpus) {
    return absl::PermissionDeniedError(
        absl::StrCat("the job needs ", MinRanks(spec), " ranks; allowed for ", user.name,
                     ": at most ", *user.max_gpus, ", which is their max_gpus in the tokens file"));
  }
  return absl::OkStatus();
}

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

absl::StatusOr<v1::Job> Cluster::CreateJob(Candidate candidate, bool validate_only,
                                           const rpc::User& user) {
  JobRecord& record = candidate.record;
  record.mutable_job()->set_owner(user.name);
  DSV_RETURN_IF_ERROR(CheckLimits(record.job().spec(), user));
  DSV_RETURN_IF_ERROR(CheckRoomFor(record));
  // A job that continues in another's folder would remove that job's checkpoints in time.
  if (const absl::Status status = CheckOwner(record.previous_owner(), user); !status.ok()) {
    return absl::PermissionDeniedError(absl::StrCat(
        "output is ", Printable(record.job().spec().output()), ", whose ", status.message()));
  }
  // The folder itself shows a job of another coordinator, or one that uses another mount. A job
  // that has just ended here may not have let go of it yet.
  if (const std::optional<JobRecord> holder = context_.store.FindJob(record.previous_owner());
      candidate.output_in_use && !(holder && HasEnded(holder->job().state()))) {
    return absl::AlreadyExistsError(absl::StrCat(
        "output is ", Printable(record.job().spec().output()), ", which job ",
        Printable(record.previous_owner()), holder ? "" : " of another coordinator", " is using"));
  }
  DSV_RETURN_IF_ERROR(candidate.objection);
  if (validate_only) return record.job();

  const std::string job_id = NewJobId();
  record.mutable_job()->set_job_id(job_id);
  if (record.job().spec().output().empty()) {
    record.mutable_job()->mutable_spec()->set_output(options_.runs_folder / job_id);
  }
  record.set_queue_position(++last_queue_position_);
  Job& job = jobs_.Add(std::move(record), context_);
  job.Save();  // A retry, or another job with the same output, must find it before the next commit.
  return job.record().job();
}

absl::StatusOr<std::optional<v1::Job>> Cluster::FindRequest(const std::string& request_id,
                                                            const std::string& digest,
                                                            const rpc::User& user) {
  if (request_id.empty()) return std::nullopt;
  const std::optional<JobRecord> record = context_.store.FindRequest(request_id);
  if (!record) return std::nullopt;
  const bool same_user = record->job().owner().empty() || record->job().owner() == user.name;
  if (same_user && (record->request_digest().empty() || record->request_digest() == digest)) {
    return record->job();
  }
  return absl::AlreadyExistsError(absl::StrCat(
      "request_id is '", Printable(request_id), "', which made job ", record->job().job_id(),
      same_user ? " from another spec" : " for another user", "; give each job its own"));
}

absl::Status Cluster::CancelJob(const std::string& job_id, bool checkpoint, const rpc::User& user) {
  DSV_RETURN_IF_ERROR(CheckOwner(job_id, user));
  const absl::StatusOr<Job*> job = FindOpenJob(job_id);
  if (job.ok()) {
    (*job)->Cancel(checkpoint, NameOf(user));
    (*job)->Save();
    return absl::OkStatus();
  }
  const std::optional<JobRecord> ended = context_.store.FindJob(job_id);
  return ended && ended->job().state() == v1::JOB_STATE_CANCELLED ? absl::OkStatus() : job.status();
}

absl::Status Cluster::PauseJob(const std::string& job_id, const rpc::User& user) {
  DSV_RETURN_IF_ERROR(CheckOwner(job_id, user));
  DSV_ASSIGN_OR_RETURN(Job* const job, FindOpenJob(job_id));
  return job->Pause(NameOf(user));
}

absl::Status Cluster::ResumeJob(const std::string& job_id, const rpc::User& user) {
  DSV_RETURN_IF_ERROR(CheckOwner(job_id, user));
  const absl::StatusOr<Job*> open = FindOpenJob(job_id);
  if (open.ok()) return (*open)->Resume(++last_queue_position_, NameOf(user));
  std::optional<JobRecord> ended = context_.store.FindJob(job_id);
  if (!ended || ended->job().state() != v1::JOB_STATE_FAILED) return open.status();
  DSV_RETURN_IF_ERROR(CheckRoomFor(*ended));
  Job& job = jobs_.Add(*std::move(ended), context_);
  DSV_RETURN_IF_ERROR(job.Resume(++last_queue_position_, NameOf(user)));
  job.Save();
  return absl::OkStatus();
}

absl::Status Cluster::DeleteJob(const std::string& job_id, const rpc::User& user) {
  DSV_RETURN_IF_ERROR(CheckOwner(job_id, user));
  const absl::StatusOr<Job*> job = FindOpenJob(job_id);
  if (job.ok()) {
    return absl::FailedPreconditionError(
        absl::StrCat("job ", job_id, " is ", StateName((*job)->state()), "; cancel it first"));
  }
  if (absl::IsNotFound(job.status())) return job.status();
  jobs_.Erase(job_id);
  context_.store.DeleteJob(job_id);
  return absl::OkStatus();
}

void Cluster::RecordDecision(const PlanTask& task, absl::StatusOr<planner::Decision> decision) {
  if (Job* const job = jobs_.Find(task.job_id))
    job->RecordDecision(task.attempt, std::move(decision));
}

void Cluster::RecordFolderResult(const FolderResult& news) {
  Job* const job = jobs_.Find(news.job_id);
  if (job == nullptr || HasEnded(job->state())) return;
  job->RecordFolderResult(news);
  if (HasEnded(job->state())) job->Save();
}

absl::StatusOr<Job*> Cluster::FindOpenJob(const std::string& job_id) {
  if (Job* const job = jobs_.Find(job_id); job != nullptr && !HasEnded(job->state())) return job;
  const std::optional<JobRecord> ended = context_.store.FindJob(job_id);
  if (!ended) return NoSuchJob(job_id);
  return absl::FailedPreconditionError(
      absl::StrCat("job ", job_id, " has ended: ", StateName(ended->job().state())));
}

absl::Status Cluster::CheckOwner(const std::string& job_id, const rpc::User& user) {
  if (user.admin) return absl::OkStatus();
  const std::string owner = context_.store.FindJob(job_id).value_or(JobRecord()).job().owner();
  if (owner.empty() || owner == user.name) return absl::OkStatus();
  return absl::PermissionDeniedError(
      absl::StrCat("job ", job_id, " belongs to ", owner, "; ", user.name, " may only view it"));
}

absl::Status Cluster::CheckRoomFor(const JobRecord& record) {
  const std::string& output = record.job().spec().output();
  if (const auto rivals = context_.store.OpenJobsWithOutput(output, record.real_output());
      !rivals.empty()) {
    return absl::AlreadyExistsError(absl::StrCat("output is ", Printable(output), ", which job ",
                                                 rivals.front().job().job_id(), " is using"));
  }
  if (std::ssize(open_jobs()) < options_.max_open_jobs) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrCat("the queue is full: ", open_jobs().size(), " jobs have not ended yet"));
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

std::string Cluster::NewJobId() {
  // Without vowels an id spells no word. It starts with a letter, so nothing takes it for a number.
  constexpr std::string_view kSymbols = "bcdfghjkmnpqrstvwxz23456789";
  constexpr size_t kLetters = 19;
  constexpr size_t kLength = 8;
  absl::BitGen random;
  std::string job_id;
  do {
    job_id = kSymbols[absl::Uniform<size_t>(random, 0, kLetters)];
    while (job_id.size() < kLength) {
      job_id += kSymbols[absl::Uniform<size_t>(random, 0, kSymbols.size())];
    }
  } while (context_.store.FindJob(job_id));
  return job_id;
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
