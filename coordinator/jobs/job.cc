#include "coordinator/jobs/job.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "absl/random/random.h"
#include "absl/strings/str_cat.h"
#include "common/job/mesh_shape.h"
#include "common/job/program.h"
#include "common/job/recipe.h"
#include "common/rpc/protocol.h"
#include "common/system/log.h"
#include "common/system/version.h"
#include "coordinator/jobs/suspects.h"
#include "coordinator/scheduling/attempt_plan.h"
#include "coordinator/store/job_record.h"

namespace dsv::coordinator {
namespace {

constexpr int kGrowthPauseOverStartTime = 10;
// Ranks that cannot write a checkpoint keep retrying for this long, rather than lose their steps.
constexpr absl::Duration kRanksStoragePatience = absl::Minutes(30);

std::string Count(int64_t count, const std::string& noun) {
  return absl::StrCat(count, " ", noun, count == 1 ? "" : "s");
}

std::string Explain(const Wait& wait, const v1::JobSpec& spec) {
  const v1::DeviceKind device = spec.scheduling().device();
  if (device == v1::DEVICE_KIND_UNSPECIFIED) return "waiting for a worker: none is registered";
  const std::string needs =
      Count(MinRanks(spec), device == v1::DEVICE_KIND_GPU ? "GPU" : "CPU slot");
  switch (wait.cause) {
    case Wait::Cause::kTooFewSlots:
      return absl::StrCat("needs ", needs, "; ready workers ",
                          IsProgram(spec) ? "that were started with --allow-programs " : "",
                          "offer ", wait.slots, " that suit it");
    case Wait::Cause::kBusy:
      return absl::StrCat("waiting for ", needs, ": jobs that go before it hold them");
    case Wait::Cause::kQuota:
      return absl::StrCat("waiting for ", needs, ": its owner's jobs may hold ", wait.slots,
                          " in all (max_gpus)");
    case Wait::Cause::kFreeing:
      break;
  }
  return absl::StrCat("waiting for ", needs, ": other jobs are stopping to make room");
}

v1::LocalRanks LocalRanksOf(const AttemptRecord& attempt, int rank) {
  const std::string& own = attempt.ranks(rank).worker_id();
  v1::LocalRanks local;
  std::map<std::string, int> workers;
  for (int index = 0; index < attempt.ranks_size(); ++index) {
    const RankRecord& each = attempt.ranks(index);
    workers.try_emplace(each.worker_id(), std::ssize(workers));
    if (index == rank) local.set_rank(local.slots_size());
    if (each.worker_id() == own) local.add_slots(each.slot());
  }
  local.set_worker(workers[own]);
  local.set_workers(static_cast<int>(workers.size()));
  return local;
}

absl::Status BeingCancelled(const std::string& job_id) {
  return absl::FailedPreconditionError(absl::StrCat("job ", job_id, " is being cancelled"));
}

}  // namespace

Job::Job(JobRecord record, JobContext& context)
    : record_(std::move(record)),
      context_(context),
      storage_(record_, context),
      launched_at_(context.now),
      progress_time_(context.wall) {
  if (state() == v1::JOB_STATE_UNSPECIFIED) {
    *record_.mutable_job()->mutable_create_time() = rpc::ToTimestamp(context_.wall);
    SetState(v1::JOB_STATE_QUEUED, "");
    storage_.TakeHolds();
    return;
  }
  if (record_.has_folder() && !HasEnded(state())) storage_.TakeHolds();
  if (record_.has_attempt() && record_.attempt().folder_token().empty()) {
    record_.clear_attempt();
    SetState(v1::JOB_STATE_QUEUED, "release 0.1.0 left it running, so it restarts");
  } else if (record_.has_attempt()) {
    attempt_ = std::make_unique<Attempt>(*record_.mutable_attempt());
    training_ = std::make_unique<TrainingLog>(record_, context_, storage_);
    wake_at_ = context_.now + kGrowthPause;
    if (record_.attempt().awaiting_folder()) storage_.Survey(record_.attempt().folder_token());
  }
}

bool Job::wants_slots() const {
  return attempt_ || (state() == v1::JOB_STATE_QUEUED && record_.job().storage_trouble().empty());
}

bool Job::at_rest() const {
  return !attempt_ && !awaits_storage() && wake_at_ == absl::InfinitePast();
}

void Job::Cancel(bool checkpoint, const std::string& user) {
  if (!attempt_) return SetState(v1::JOB_STATE_CANCELLED, "cancelled by " + user);
  Stop(STOP_REQUEST_CANCEL, "cancelled by " + user);
  if (!checkpoint) attempt_->Kill();
}

absl::Status Job::Pause(const std::string& user) {
  if (record_.attempt().stop_request() == STOP_REQUEST_CANCEL) return BeingCancelled(id());
  if (attempt_) {
    Stop(STOP_REQUEST_PAUSE, "paused by " + user);
  } else {
    SetState(v1::JOB_STATE_PAUSED, "paused by " + user);
  }
  return absl::OkStatus();
}

absl::Status Job::Resume(int64_t queue_position, const std::string& user) {
  if (record_.attempt().stop_request() == STOP_REQUEST_CANCEL) return BeingCancelled(id());
  if (record_.attempt().stop_request() == STOP_REQUEST_PAUSE) {
    Stop(STOP_REQUEST_REQUEUE, "resumed by " + user);
  } else if (state() == v1::JOB_STATE_PAUSED || state() == v1::JOB_STATE_FAILED) {
    if (state() == v1::JOB_STATE_FAILED) {
      record_.mutable_job()->clear_end_time();
      record_.clear_faults();
      record_.clear_suspects();
      storage_.TakeHolds();
    }
    SetStorageTrouble("");
    // Move the job to the back of the queue, or it would preempt the jobs that took over its slots.
    record_.set_queue_position(queue_position);
    wake_at_ = absl::InfinitePast();
    SetState(v1::JOB_STATE_QUEUED, "resumed by " + user);
  }
  return absl::OkStatus();
}

Demand Job::MakeDemand() const {
  const bool due = wake_at_ == absl::InfinitePast();
  // Place the ranks by the planned parallel groups, unless the number of ranks may still change.
  const bool planned = record_.job().has_plan() && !IsElastic(spec());
  const MeshShape mesh(planned ? record_.job().plan() : spec().parallel());
  Demand demand{.phase = due ? Demand::Phase::kWaiting : Demand::Phase::kDelayed,
                .kind = spec().scheduling().device(),
                .rank_memory_bytes = record_.rank_memory_bytes(),
                .min_ranks = MinRanks(spec()),
                .max_ranks = spec().parallel().ranks(),
                .groups = mesh.data_parallel,
                .tensor_ranks = mesh.tensor_parallel,
                .rank_multiple = static_cast<int>(mesh.rank_multiple),
                .ranks = record_.attempt().ranks_size(),
                .may_grow = due && state() == v1::JOB_STATE_RUNNING && record_.attempt().training(),
                .one_rank_a_node = spec().test_links(),
                .is_program = IsProgram(spec())};
  // We cannot know how a user's script groups its ranks, so it grows by multiples of `min_ranks`.
  if (demand.is_program) demand.rank_multiple = demand.min_ranks;
  if (attempt_) {
    const AttemptRecord& attempt = record_.attempt();
    const bool for_good =
        attempt.stop_request() >= STOP_REQUEST_PAUSE || attempt.fault() == FAULT_FATAL;
    demand.phase = attempt_->ending() ? Demand::Phase::kReturning : Demand::Phase::kRunning;
    if (for_good || attempt.completed()) demand.phase = Demand::Phase::kLeaving;
  }
  return demand;
}

void Job::ChooseDevice(v1::DeviceKind device) {
  record_.mutable_job()->mutable_spec()->mutable_scheduling()->set_device(device);
  wait_.reset();
  unsaved_ = true;
}

bool Job::SetWait(const Wait& wait) {
  if (wait_ == wait) return false;
  std::string reason = Explain(wait, spec());
  if (wait.workers_of_other_releases > 0) {
    absl::StrAppend(&reason, "; ", Count(wait.workers_of_other_releases, "worker"),
                    " must first be restarted with the coordinator's release, ",
                    std::string(Version()));
  }
  SetState(v1::JOB_STATE_QUEUED, reason);
  wait_ = wait;
  return true;
}

void Job::Launch(AttemptRecord attempt) {
  v1::Job& job = *record_.mutable_job();
  job.set_attempt(std::max(job.attempt(), skipped_attempt_) + 1);
  job.clear_stop_error();
  if (!job.has_start_time()) *job.mutable_start_time() = rpc::ToTimestamp(context_.wall);
  if (record_.faults() == 0) progress_time_ = context_.wall;
  *job.mutable_plan() = PlanAttempt(record_, attempt);
  job.clear_placements();
  for (const RankRecord& rank : attempt.ranks()) {
    v1::RankPlacement& placement = *job.add_placements();
    placement.set_worker_id(rank.worker_id());
    placement.set_slot(rank.slot());
  }
  record_.set_layout_version(0);
  attempt.set_awaiting_folder(true);
  attempt.set_program(IsProgram(spec()) || IsRecipe(spec()));
  attempt.set_folder_token(
      absl::StrCat(absl::Hex(absl::Uniform<uint64_t>(absl::BitGen()), absl::kZeroPad16)));
  *record_.mutable_attempt() = std::move(attempt);
  attempt_ = std::make_unique<Attempt>(*record_.mutable_attempt());
  training_ = std::make_unique<TrainingLog>(record_, context_, storage_);
  storage_.Survey(record_.attempt().folder_token());
  for (int rank = 0; rank < job.placements_size(); ++rank) attempt_->Attach(rank, false);
  launched_at_ = context_.now;
  SetState(v1::JOB_STATE_STARTING,
           absl::StrCat("attempt ", job.attempt(), " on ", Count(job.placements_size(), "rank")));
}

void Job::Requeue(const std::string& reason) {
  if (!attempt_->ending()) Stop(STOP_REQUEST_REQUEUE, reason);
}

bool Job::Expects(const v1::RankId& id, const std::string& worker_id) const {
  const auto& ranks = record_.attempt().ranks();
  return id.attempt() == record_.job().attempt() && id.rank() >= 0 && id.rank() < ranks.size() &&
         ranks[id.rank()].worker_id() == worker_id && !ranks[id.rank()].gone();
}

void Job::Record(const v1::RankReport& report) {
  unsaved_ = true;
  const int rank = report.id().rank();
  if (report.has_log()) {
    v1::LogLine line;
    *line.mutable_time() = report.time();
    line.set_attempt(report.id().attempt());
    line.set_rank(rank);
    line.set_text(Abridge(report.log()));
    context_.store.AddLogLine(record_, std::move(line));
  } else if (report.has_exit()) {
    attempt_->RecordExit(rank, report.exit(), spec().steps());
  } else if (rank == 0 && report.has_store_port()) {
    record_.mutable_attempt()->set_store_port(report.store_port());
    // A user's script may never report a step, so it counts as running from its launch. It is
    // restarted on more ranks only if it does report steps, since otherwise it may have no
    // checkpoint.
    if (IsProgram(spec()) && state() == v1::JOB_STATE_STARTING) SetState(v1::JOB_STATE_RUNNING, "");
  } else if (rank == 0 || report.event().has_warning()) {
    const bool was_training = record_.attempt().training();
    if (const absl::Status status = training_->Record(report.event()); !status.ok()) {
      attempt_->Fail(FAULT_FATAL, std::string(status.message()));
    }
    if (report.event().has_step()) progress_time_ = context_.wall;
    if (report.event().has_checkpoint()) storage_faults_ = 0;
    if (!was_training && record_.attempt().training() && state() != v1::JOB_STATE_STOPPING) {
      wake_at_ = context_.now +
                 std::max(kGrowthPause, kGrowthPauseOverStartTime * (context_.now - launched_at_));
      SetState(v1::JOB_STATE_RUNNING, "");
    }
  }
}

void Job::AttachRank(int rank, bool held) {
  attempt_->Attach(rank, held);
  if (rank == 0 && held) training_->layout_updater().PushIfUnused();
}

void Job::LoseRank(int rank, const std::string& reason) {
  attempt_->RecordLoss(rank, reason);
  unsaved_ = true;
}

void Job::RecordDecision(int attempt, absl::StatusOr<planner::Decision> decision) {
  if (attempt != record_.job().attempt() || !training_) return;
  training_->layout_updater().RecordDecision(std::move(decision));
  unsaved_ = true;
}

Job::Change Job::Advance() {
  Change change;
  if (wake_at_ != absl::InfinitePast() && context_.now >= wake_at_) {
    wake_at_ = absl::InfinitePast();
    demand_changed_ = true;
  }
  if (attempt_) {
    AdvanceAttempt(change);
  } else if (awaits_storage() && wake_at_ == absl::InfinitePast() && !storage_.surveying()) {
    storage_.Survey("");
  }
  change.demand = std::exchange(demand_changed_, false);
  return change;
}

void Job::AdvanceAttempt(Change& change) {
  AttemptRecord& attempt = *record_.mutable_attempt();
  const std::string trouble = WatchStorage();
  std::vector<Attempt::Order> orders;
  attempt_->set_slow_steps_are_hangs(!record_.lenient_hangs() && trouble.empty());
  unsaved_ |= attempt_->Advance(context_.now, orders);
  for (const Attempt::Order& order : orders) Order(order);

  const bool cancelled = attempt.stop_request() == STOP_REQUEST_CANCEL;
  // Wait until all steps are written to the output folder before the job is seen to end, unless the
  // storage has failed or the job was cancelled without a checkpoint.
  if (attempt_->over() &&
      (storage_.idle() || !trouble.empty() || (cancelled && !attempt.saved()))) {
    if (!storage_.idle() && attempt.fault() != FAULT_FATAL) attempt_->Fail(FAULT_STORAGE, trouble);
    const bool slow_step = attempt_->ended_for_slow_step();
    attempt_.reset();
    training_.reset();
    Conclude(attempt, slow_step);
    change.released.Swap(attempt.mutable_ranks());
    record_.clear_attempt();
  } else if (attempt_->ending() && !attempt_->over()) {
    const bool faulted = attempt.fault() != FAULT_UNSPECIFIED && !cancelled;
    SetState(v1::JOB_STATE_STOPPING, faulted ? attempt.fault_message() : attempt.stop_reason());
  } else if (state() == v1::JOB_STATE_RUNNING) {
    SetState(state(), trouble.empty() ? "" : kWaitingForStorage + trouble);
  }
}

void Job::Save() {
  if (std::exchange(unsaved_, false)) context_.store.SaveJob(record_);
}

void Job::SetState(v1::JobState state, const std::string& reason) {
  v1::Job& job = *record_.mutable_job();
  std::string abridged = Abridge(reason);
  if (state == job.state() && abridged == job.state_reason()) return;
  if (state != job.state()) {
    demand_changed_ = true;
    wait_.reset();
    if (state == v1::JOB_STATE_QUEUED)
      record_.set_waiting_since(absl::ToUnixSeconds(context_.wall));
    LogInfo("job " + StateName(state), {{"job", id()}, {"reason", abridged}});
  }
  job.set_state(state);
  job.set_state_reason(std::move(abridged));
  if (!attempt_) job.clear_seconds_left();
  if (HasEnded(state)) {
    *job.mutable_end_time() = rpc::ToTimestamp(context_.wall);
    job.clear_storage_trouble();
    context_.totals.failed_jobs += state == v1::JOB_STATE_FAILED;
    storage_.Close();
  }
  v1::JobEvent event;
  event.mutable_state_change()->set_state(state);
  event.mutable_state_change()->set_reason(job.state_reason());
  context_.Emit(record_, std::move(event));
  unsaved_ = true;
}

void Job::Stop(StopRequest stop_request, const std::string& reason) {
  attempt_->Stop(stop_request, reason);
  demand_changed_ = unsaved_ = true;
}

void Job::Order(const Attempt::Order& order) {
  const v1::Job& job = record_.job();
  const AttemptRecord& attempt = record_.attempt();
  const RankRecord& rank = attempt.ranks(order.rank);
  v1::CoordinatorMessage& message =
      context_.orders.emplace_back(WorkerOrder{rank.worker_id()}).message;
  if (order.kind != Attempt::Order::Kind::kStart) {
    *message.mutable_stop()->mutable_id() = rpc::MakeRankId(id(), job.attempt(), order.rank);
    message.mutable_stop()->set_checkpoint(order.kind == Attempt::Order::Kind::kStop);
    return;
  }
  message.mutable_start()->set_slot(rank.slot());
  v1::RankAssignment& assignment = *message.mutable_start()->mutable_assignment();
  assignment.set_job_id(id());
  assignment.set_attempt(job.attempt());
  *assignment.mutable_spec() = AttemptSpec(record_);
  assignment.set_rank(order.rank);
  assignment.set_ranks(attempt.ranks_size());
  std::map<std::string, int> nodes;
  for (const RankRecord& each : attempt.ranks()) {
    assignment.add_nodes(nodes.try_emplace(each.host_name(), std::ssize(nodes)).first->second);
  }
  if (attempt.program()) *assignment.mutable_local() = LocalRanksOf(attempt, order.rank);
  assignment.set_store_host(attempt.store_host());
  assignment.set_store_port(attempt.store_port());
  assignment.set_attempt_folder(AttemptFolder(record_));
  assignment.set_folder_token(attempt.folder_token());
  assignment.set_storage_patience_seconds(absl::ToDoubleSeconds(kRanksStoragePatience));
  for (const v1::Checkpoint& saved : job.checkpoints()) assignment.add_checkpoints(saved.path());
  std::ranges::reverse(*assignment.mutable_checkpoints());
  if (record_.has_calibration()) *assignment.mutable_calibration() = record_.calibration();
}

void Job::Conclude(const AttemptRecord& attempt, bool slow_step) {
  wake_at_ = absl::InfinitePast();
  SetStorageTrouble("");
  if (attempt.stop_request() != STOP_REQUEST_UNSPECIFIED && attempt.training() &&
      !attempt.saved()) {
    record_.mutable_job()->set_stop_error(Abridge(
        attempt.fault() == FAULT_UNSPECIFIED ? "the ranks were killed before they had stopped"
                                             : attempt.fault_message()));
  }
  const std::string& error = record_.job().stop_error();
  const std::string stopped =
      attempt.stop_reason() + (error.empty() ? "" : ", with no checkpoint: " + error);
  if (attempt.stop_request() == STOP_REQUEST_CANCEL) {
    return SetState(v1::JOB_STATE_CANCELLED, stopped);
  }
  // If writes to the output folder are still pending, the job is queued again. It then succeeds
  // once the folder can be read and shows that training has finished.
  if (attempt.completed() && storage_.idle()) return Complete();
  if (attempt.fault() == FAULT_FATAL) {
    return SetState(v1::JOB_STATE_FAILED, attempt.fault_message());
  }
  if (attempt.stop_request() == STOP_REQUEST_PAUSE) return SetState(v1::JOB_STATE_PAUSED, stopped);
  if (attempt.fault() == FAULT_UNSPECIFIED) {
    return SetState(v1::JOB_STATE_QUEUED, attempt.stop_reason());
  }
  Restart(attempt, slow_step);
}

void Job::Restart(const AttemptRecord& attempt, bool slow_step) {
  const bool avoided = SuspectWorker(attempt, record_, context_);
  if (attempt.fault() == FAULT_STORAGE) {
    const absl::Duration pause = kFirstBackoff * std::exp2(storage_faults_++);
    return AwaitStorage(attempt.fault_message(),
                        avoided ? kFirstBackoff : std::min(pause, kLongestStorageBackoff));
  }
  ++context_.totals.faults;
  record_.set_restarts(record_.restarts() + 1);
  if (slow_step) record_.set_lenient_hangs(true);
  if (avoided || slow_step) {
    return SetState(v1::JOB_STATE_QUEUED, absl::StrCat(attempt.fault_message(), " (restarting",
                                                       avoided ? " on other workers)" : ")"));
  }
  record_.set_faults(record_.faults() + 1);
  const int limit = spec().scheduling().max_restarts();
  if (record_.faults() > limit) {
    return SetState(v1::JOB_STATE_FAILED,
                    absl::StrCat(attempt.fault_message(), " (gave up after ",
                                 Count(limit, "restart"), "; see scheduling.max_restarts)"));
  }
  const absl::Duration backoff =
      std::min(kFirstBackoff * std::exp2(record_.faults() - 1), kLongestBackoff);
  wake_at_ = context_.now + backoff;
  SetState(v1::JOB_STATE_QUEUED,
           absl::StrCat(attempt.fault_message(), " (restart ", record_.faults(), " of ", limit,
                        " in ", absl::FormatDuration(backoff), ")"));
}

}  // namespace dsv::coordinator
