// The methods of Cluster that handle workers' messages.

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/rpc/protocol.h"
#include "common/system/log.h"
#include "common/system/status_macros.h"
#include "coordinator/cluster/cluster.h"

namespace dsv::coordinator {
namespace {

constexpr int kHeartbeatsPerLease = 8;
constexpr absl::Duration kWarningInterval = absl::Seconds(10);

// Whether `id` names the rank for which `slot` is reserved, in its job's present attempt.
bool IsReservedFor(const SlotUse& slot, const Job& job, const v1::RankId& id) {
  return rpc::SameRank(id, rpc::MakeRankId(job.id(), job.record().job().attempt(), slot.rank));
}

}  // namespace

void Cluster::Receive(const std::shared_ptr<WorkerStream>& stream,
                      const v1::WorkerMessage& message) {
  const bool registered = worker_of_stream_.contains(stream.get());
  if (registered == message.has_registration()) {
    return stream->Close(absl::InvalidArgumentError("a registration comes first, and once"));
  }
  if (!registered) {
    const absl::Status status = Register(stream, message.registration());
    if (!status.ok()) stream->Close(status);
    return;
  }
  Member* const member = MemberOn(*stream);
  if (member == nullptr) return;
  membership_.Renew(*member, context_.now);
  if (message.has_heartbeat()) RecordHeartbeat(*member, message.heartbeat());
  for (const v1::RankReport& report : message.reports().reports()) RecordReport(*member, report);
  v1::CoordinatorMessage answer;
  answer.mutable_acknowledgement()->set_sequence(member->record.last_report());
  Send(*member, std::move(answer));
}

void Cluster::Disconnect(const WorkerStream& stream) {
  if (Member* const member = MemberOn(stream)) {
    LogInfo("worker detached", {{"worker", member->id()}});
    membership_.Detach(*member, context_.now);
    for (const SlotUse& slot : member->slots) {
      if (Job* const job = jobs_.Find(slot.job_id)) job->DetachRank(slot.rank);
    }
  }
  worker_of_stream_.erase(&stream);
}

void Cluster::CloseStreams(const absl::Status& status) {
  for (const auto& [id, member] : membership_.members()) {
    if (member.stream) member.stream->Close(status);
  }
}

absl::StatusOr<v1::Worker> Cluster::SetDrained(const std::string& worker_id, bool drained) {
  Member* const member = membership_.Find(worker_id);
  if (member == nullptr) {
    return absl::NotFoundError(absl::StrCat("there is no worker '", Abridge(worker_id), "'"));
  }
  member->record.set_drained(drained);
  if (!drained) member->set_aside_reason.clear();
  member->unsaved = reschedule_ = true;
  Evacuate(*member);
  return member->Describe();
}

absl::Status Cluster::Register(const std::shared_ptr<WorkerStream>& stream,
                               const v1::Registration& registration) {
  DSV_RETURN_IF_ERROR(membership_.Check(registration));
  DSV_RETURN_IF_ERROR(CheckCluster(registration));
  if (const Member* const known = membership_.Find(registration.worker_id());
      known != nullptr && known->record.incarnation() != registration.incarnation()) {
    LoseRanks(*known, "was lost: the worker restarted");
  }
  Member& member = membership_.Attach(registration, stream, context_.now);
  worker_of_stream_[stream.get()] = member.id();
  reschedule_ = true;
  LogInfo("worker attached", {{"worker", member.id()},
                              {"slots", registration.slots_size()},
                              {"ranks", registration.ranks_size()}});
  v1::CoordinatorMessage welcome;
  welcome.mutable_welcome()->set_lease_seconds(absl::ToDoubleSeconds(options_.lease));
  welcome.mutable_welcome()->set_heartbeat_seconds(
      absl::ToDoubleSeconds(options_.lease / kHeartbeatsPerLease));
  welcome.mutable_welcome()->set_cluster_id(context_.store.cluster_id());
  welcome.mutable_welcome()->set_term(context_.store.term());
  Send(member, std::move(welcome));

  for (const SlotUse& slot : member.slots) {
    if (Job* const job = jobs_.Find(slot.job_id)) {
      job->AttachRank(slot.rank, std::ranges::any_of(registration.ranks(), [&](const auto& held) {
                        return IsReservedFor(slot, *job, held.id());
                      }));
    }
  }
  for (const v1::HeldRank& held : registration.ranks()) {
    Job* const owner = jobs_.Find(held.id().job_id());
    if (owner != nullptr && owner->Expects(held.id(), member.id())) continue;
    if (owner != nullptr) owner->SkipAttempt(held.id().attempt());
    if (!held.exited()) StopStray(member, held.id());
  }
  Evacuate(member);
  return absl::OkStatus();
}

absl::Status Cluster::CheckCluster(const v1::Registration& registration) {
  const Store& store = context_.store;
  if (registration.cluster_id() == store.cluster_id()) {
    if (store.term() == 0 || registration.term() <= store.term()) return absl::OkStatus();
    return absl::UnavailableError("this coordinator has been replaced as the leader");
  }
  if (registration.cluster_id().empty() || options_.adopt_workers) return absl::OkStatus();
  const std::string refusal = absl::StrCat(
      "worker ", registration.worker_id(), " belongs to cluster ",
      Abridge(registration.cluster_id()), ", but the coordinator's database is that of cluster ",
      store.cluster_id(),
      ". Start the coordinator on the right database or, if that is lost, with --adopt-workers");
  if (context_.now >= warn_of_strangers_at_) {
    warn_of_strangers_at_ = context_.now + kWarningInterval;
    LogWarning(refusal);
  }
  return absl::FailedPreconditionError(refusal);
}

// Stops a rank that the coordinator does not expect. A rank of a replaced attempt is killed. A rank
// of an attempt that the database lacks may hold the run's newest steps, so it checkpoints first.
void Cluster::StopStray(Member& member, const v1::RankId& id) {
  const std::optional<JobRecord> known = context_.store.FindJob(id.job_id());
  const bool unheard_of = !known || id.attempt() > known->job().attempt();
  if (unheard_of) {
    LogWarning("a worker runs a rank that the database does not know; it will checkpoint and stop",
               {{"worker", member.id()}, {"rank", Abridge(rpc::RankName(id))}});
  }
  v1::CoordinatorMessage stop;
  *stop.mutable_stop()->mutable_id() = id;
  stop.mutable_stop()->set_checkpoint(unheard_of);
  Send(member, std::move(stop));
}

void Cluster::SetAsideExcluded() {
  reschedule_ |= membership_.Reinstate(context_.now);
  for (const Exclusion& exclusion : std::exchange(context_.exclusions, {})) {
    Member* const member = membership_.Find(exclusion.worker_id);
    if (member == nullptr) continue;
    LogWarning("worker set aside", {{"worker", member->id()}, {"reason", exclusion.reason}});
    Membership::SetAside(*member, exclusion.reason, context_.now, options_.set_aside);
    reschedule_ = true;
  }
}

void Cluster::RecordHeartbeat(Member& member, const v1::Heartbeat& heartbeat) {
  for (const SlotUse& slot : member.slots) {
    if (Job* const job = jobs_.Find(slot.job_id)) {
      const auto is_rank = [&](const v1::RankId& id) { return IsReservedFor(slot, *job, id); };
      const auto stall = std::ranges::find_if(heartbeat.stalled(), is_rank, &v1::StalledRank::id);
      job->SetHealth(slot.rank, std::ranges::any_of(heartbeat.overdue(), is_rank),
                     stall == heartbeat.stalled().end() ? nullptr : &*stall);
    }
  }
  auto& offers = *member.record.mutable_worker()->mutable_slots();
  for (int index = 0; index < std::min(offers.size(), heartbeat.slots_size()); ++index) {
    const v1::Slot& measured = heartbeat.slots(index);
    if (measured.has_utilization() && measured.utilization() >= 0 && measured.utilization() <= 1) {
      offers[index].set_utilization(measured.utilization());
      offers[index].set_memory_used_bytes(measured.memory_used_bytes());
    }
  }
  if (heartbeat.leaving() && !member.leaving) {
    member.leaving = reschedule_ = true;
    Evacuate(member);
  }
}

void Cluster::RecordReport(Member& member, const v1::RankReport& report) {
  if (report.sequence() <= member.record.last_report()) return;
  member.record.set_last_report(report.sequence());
  member.unsaved = true;
  if (report.has_exit()) {
    for (SlotUse& slot : member.slots) {
      if (slot.occupant && rpc::SameRank(*slot.occupant, report.id())) slot.occupant.reset();
    }
    reschedule_ = true;
  }
  Job* const job = jobs_.Find(report.id().job_id());
  if (job != nullptr && job->Expects(report.id(), member.id())) job->Record(report);
}

void Cluster::ExpireWorkers() {
  for (const Member* member : membership_.Expire(context_.now)) {
    Log(member->leaving ? LogLevel::kInfo : LogLevel::kWarning,
        member->leaving ? "worker left" : "worker lost", {{"worker", member->id()}});
    if (!member->leaving) ++context_.totals.lost_workers;
    LoseRanks(*member, "was lost with its worker");
    reschedule_ = true;
  }
}

void Cluster::LoseRanks(const Member& member, const std::string& reason) {
  for (const SlotUse& slot : member.slots) {
    if (Job* const job = jobs_.Find(slot.job_id)) job->LoseRank(slot.rank, reason);
  }
}

void Cluster::Evacuate(const Member& member) {
  if (!member.leaving && !member.record.drained()) return;
  for (const SlotUse& slot : member.slots) {
    if (Job* const job = jobs_.Find(slot.job_id)) {
      job->Requeue(absl::StrCat("worker ", member.id(),
                                member.leaving ? " is shutting down" : " is being drained"));
    }
  }
}

void Cluster::Send(Member& member, v1::CoordinatorMessage message) {
  if (!member.stream) return;
  if (message.has_start()) {
    member.slots[message.start().slot()].occupant = rpc::RankIdOf(message.start().assignment());
  }
  unsent_.emplace_back(member.stream, std::move(message));
}

Member* Cluster::MemberOn(const WorkerStream& stream) {
  const auto found = worker_of_stream_.find(&stream);
  Member* const member =
      found == worker_of_stream_.end() ? nullptr : membership_.Find(found->second);
  return member != nullptr && member->stream.get() == &stream ? member : nullptr;
}

}  // namespace dsv::coordinator
