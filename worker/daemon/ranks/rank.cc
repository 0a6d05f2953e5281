#include "worker/daemon/ranks/rank.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <csignal>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "common/job/program.h"
#include "common/job/recipe.h"
#include "common/rpc/clock.h"
#include "common/rpc/protocol.h"
#include "common/system/log.h"
#include "common/system/printable.h"

namespace dsv::daemon {
namespace {

constexpr absl::Duration kCheckInterval = absl::Milliseconds(250);
constexpr absl::Duration kExitPollInterval = absl::Milliseconds(10);
// How long a process may take to exit after it has reported its outcome.
constexpr absl::Duration kLingerLimit = absl::Seconds(20);
// The timeouts for checking storage before a rank starts, and after a rank has failed.
constexpr absl::Duration kStartPatience = absl::Minutes(1);
constexpr absl::Duration kEndPatience = absl::Seconds(10);
// A rank's output is read at most this fast, so that a flood costs the daemon little CPU.
constexpr double kOutputBytesPerSecond = 4 << 20;

void WaitForWork(const TrainerChannel& channel, bool listening, int output, int wake) {
  const auto channel_events = static_cast<int16_t>(POLLIN | (channel.has_unsent() ? POLLOUT : 0));
  std::array<pollfd, 3> fds = {
      {{listening ? channel.fd() : -1, channel_events}, {output, POLLIN}, {wake, POLLIN}}};
  // Once the channel and the output are both closed, the process is about to exit, so poll faster.
  const absl::Duration timeout =
      channel.fd() < 0 && output < 0 ? kExitPollInterval : kCheckInterval;
  poll(fds.data(), fds.size(), static_cast<int>(absl::ToInt64Milliseconds(timeout)));
  eventfd_t ignored = 0;
  eventfd_read(wake, &ignored);
}

std::string Summary(const v1::RankExit& exit) {
  if (exit.has_finished()) return absl::StrCat("finished at step ", exit.finished().step());
  return exit.has_failed() ? exit.failed().message() : exit.died();
}

}  // namespace

Rank::Rank(RankOptions options, LocalSlot slot, v1::RankAssignment assignment, Outbox& outbox)
    : options_(std::move(options)),
      slot_(std::move(slot)),
      id_(rpc::RankIdOf(assignment)),
      outbox_(outbox),
      wake_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)),
      assignment_(std::move(assignment)),
      watch_({.silence = options_.silence,
              .hang = absl::Seconds(assignment_.spec().scheduling().hang_seconds())}) {
  const v1::JobSpec& spec = assignment_.spec();
  if (IsProgram(spec) || IsRecipe(spec)) program_.emplace(spec.steps());
  has_begun_ = program_.has_value();  // A user's program need not report its start.
  thread_ = std::thread([this] {
    v1::RankReport report = NewReport();
    *report.mutable_exit() = Run();
    SetHealth(ProgressWatch::Health::kWell);
    LogInfo("rank ended", {{"rank", rpc::RankName(id_)}, {"outcome", Summary(report.exit())}});
    // Hold the lock, so that a thread that has seen the exit report also finds the slot free.
    const std::lock_guard lock(mutex_);
    exit_sequence_ = outbox_.Push(std::move(report));
  });
}

Rank::~Rank() {
  Kill("its worker shut down");
  thread_.join();
}

void Rank::Send(v1::TrainerCommand command) {
  const std::lock_guard lock(mutex_);
  commands_.push_back(std::move(command));
  eventfd_write(wake_.get(), 1);
}

void Rank::Kill(const std::string& reason) {
  const std::lock_guard lock(mutex_);
  if (kill_reason_.empty()) kill_reason_ = reason;
  eventfd_write(wake_.get(), 1);
}

std::optional<int64_t> Rank::exit_sequence() const {
  const std::lock_guard lock(mutex_);
  return exit_sequence_;
}

void Rank::DescribeHealth(v1::Heartbeat& heartbeat) const {
  const std::lock_guard lock(mutex_);
  if (health_ == ProgressWatch::Health::kWell) return;
  *heartbeat.add_stalled() = stall_;
  if (health_ != ProgressWatch::Health::kSlow) *heartbeat.add_overdue() = id_;
}

void Rank::SetHealth(ProgressWatch::Health health) {
  const std::lock_guard lock(mutex_);
  health_ = health;
  if (health == ProgressWatch::Health::kWell) return;
  *stall_.mutable_id() = id_;
  *stall_.mutable_progress() = progress_;
  stall_.set_asleep(watch_.asleep());
}

bool Rank::killed() const {
  const std::lock_guard lock(mutex_);
  return !kill_reason_.empty();
}

std::optional<v1::RankExit> Rank::FindStorageFault(StorageCheck check,
                                                   absl::Duration patience) const {
  const absl::Status status =
      CheckStorage(assignment_, check, patience, [this] { return killed(); });
  if (status.ok()) return std::nullopt;
  const std::string message = Printable(std::string(status.message()));
  v1::RankExit exit;
  if (absl::IsCancelled(status)) {
    exit.set_died("was given up while it waited for its storage");
  } else if (absl::IsAlreadyExists(status)) {
    exit.set_died("could not start: " + message);
  } else {
    exit.mutable_failed()->set_message(message);
    exit.mutable_failed()->set_storage(true);
  }
  return exit;
}

v1::RankExit Rank::Run() {
  const double hang_seconds = assignment_.spec().scheduling().hang_seconds();
  const absl::Duration patience =
      hang_seconds > 0 ? std::min(absl::Seconds(hang_seconds), kStartPatience) : kStartPatience;
  if (const auto fault = FindStorageFault(StorageCheck::kEnter, patience)) return *fault;
  v1::RankExit exit = RunTrainer();
  if (exit.has_finished() || exit.failed().storage() || killed()) return exit;
  // Check the storage, since a trainer sees a lost mount as a missing clip or a fatal signal.
  const bool fatal = exit.has_failed() && !exit.failed().retryable();
  const auto fault =
      FindStorageFault(fatal ? StorageCheck::kWrite : StorageCheck::kRead, kEndPatience);
  return fault && fault->has_failed() ? *fault : exit;
}

v1::RankExit Rank::RunTrainer() {
  v1::RankExit exit;
  absl::StatusOr<LaunchedTrainer> trainer = LaunchTrainer(options_.launch, slot_, assignment_);
  if (!trainer.ok()) {
    exit.set_died("could not start: " + Printable(std::string(trainer.status().message())));
    return exit;
  }
  LogInfo(
      "rank started",
      {{"rank", rpc::RankName(id_)}, {"device", slot_.device}, {"pid", trainer->process->pid()}});
  if (id_.rank() == 0) {
    assignment_.set_store_port(trainer->store_port);
    v1::RankReport report = NewReport();
    report.set_store_port(trainer->store_port);
    outbox_.Push(std::move(report));
  }
  TrainerChannel channel(std::move(trainer->channel));
  v1::TrainerCommand start;
  *start.mutable_start() = assignment_;
  channel.Queue(start);

  const ExitStatus status = Supervise(*trainer, channel);
  ReportLines(log_.Finish());
  if (last_word_.outcome_case() != v1::RankExit::OUTCOME_NOT_SET) return last_word_;
  const std::lock_guard lock(mutex_);
  std::string ending = status.ToString();
  if (!kill_reason_.empty()) {
    ending = "was killed because " + kill_reason_;
  } else if (status.signal != SIGKILL && !log_.last_line().empty()) {
    ending += " after printing: " + log_.last_line();
  }
  if (program_) return program_->Outcome(status, ending, !kill_reason_.empty());
  exit.set_died(ending);
  return exit;
}

ExitStatus Rank::Supervise(LaunchedTrainer& trainer, TrainerChannel& channel) {
  auto checked_at = std::chrono::steady_clock::now();
  while (true) {
    TakeOrders(trainer, channel);
    const bool listening = !program_ || !program_->reports_too_fast();
    WaitForWork(channel, listening, trainer.output.get(), wake_.get());
    // Poll first, so that the reads below miss nothing that the process wrote before it exited.
    const std::optional<ExitStatus> status = trainer.process->Poll();
    ReadOutput(trainer.output);
    if (status || listening)
      ReadEvents(channel, program_ && !status ? 1 : TrainerChannel::kAllReads);
    if (status) return *status;
    const auto now = std::chrono::steady_clock::now();
    if (const absl::Duration elapsed = absl::FromChrono(now - checked_at);
        elapsed >= kCheckInterval) {
      program_ ? CheckProgram(elapsed) : CheckHealth(trainer.process->pid(), elapsed);
      checked_at = now;
    }
  }
}

void Rank::TakeOrders(LaunchedTrainer& trainer, TrainerChannel& channel) {
  const std::lock_guard lock(mutex_);
  if (!kill_reason_.empty()) {
    trainer.process->Signal(IsProgram(assignment_.spec()) ? kGuardKillSignal : SIGKILL);
  }
  for (const v1::TrainerCommand& command : commands_) {
    channel.Queue(command);
    if (program_ && command.has_stop() && program_->AskToStop()) trainer.process->Signal(SIGTERM);
  }
  commands_.clear();
  channel.Flush();
}

void Rank::ReadEvents(TrainerChannel& channel, int max_reads) {
  std::vector<v1::TrainerEvent> events;
  const absl::Status status = channel.Receive(events, max_reads);
  for (v1::TrainerEvent& event : events) {
    if (program_) {
      program_->Record(event);
      // A program's exit status decides its outcome. Only DSV's own recipes may report a failure.
      if (event.has_finished() || (event.has_failed() && !IsRecipe(assignment_.spec()))) continue;
    }
    if (event.has_progress()) {
      progress_ = event.progress();
      if (progress_.activity() != v1::ACTIVITY_LOADING) has_begun_ = true;
      // A program's step may sleep or take unusually long, so only `hang_seconds` limits it.
      watch_.RecordProgress(program_ ? v1::ACTIVITY_UNSPECIFIED : progress_.activity(),
                            progress_.step());
      progressed_ = true;
      SetHealth(ProgressWatch::Health::kWell);
    } else if (event.has_finished()) {
      *last_word_.mutable_finished() = event.finished();
    } else if (event.has_failed()) {
      *last_word_.mutable_failed() = event.failed();
    } else if (event.event_case() != v1::TrainerEvent::EVENT_NOT_SET) {
      v1::RankReport report = NewReport();
      *report.mutable_event() = std::move(event);
      outbox_.Push(std::move(report));
    }
  }
  if (!status.ok()) Kill(std::string(status.message()));
}

void Rank::ReadOutput(UniqueFd& output) {
  if (!output.valid()) return;
  std::array<char, 64 << 10> buffer;  // The capacity of a pipe.
  const ssize_t count = read(output.get(), buffer.data(), buffer.size());
  if (count == 0) output.Reset();
  if (count <= 0) return;
  ReportLines(log_.Feed({buffer.data(), static_cast<size_t>(count)}, rpc::MonotonicNow()));
  absl::SleepFor(absl::Seconds(count / kOutputBytesPerSecond));
}

void Rank::CheckProgram(absl::Duration elapsed) {
  const bool flooding = program_->reports_too_fast();
  program_->Pass(elapsed);
  if (program_->terminated_for() > options_.grace) Kill("it did not exit after SIGTERM");
  if (flooding && !std::exchange(warned_of_flood_, true)) {
    v1::RankReport report = NewReport();
    report.mutable_event()->set_warning(
        absl::StrCat("rank ", id_.rank(), " is being slowed down, since it sends more than ",
                     ProgramRank::kReportsPerSecond, " reports or 10 warnings a second"));
    outbox_.Push(std::move(report));
  }
  if (program_->in_loop() && !flooding) return CheckHealth(progress_.process_id(), elapsed);
  SetHealth(ProgressWatch::Health::kWell);
}

void Rank::CheckHealth(pid_t pid, absl::Duration elapsed) {
  if (last_word_.outcome_case() != v1::RankExit::OUTCOME_NOT_SET) {
    lingered_ += elapsed;
    // Kill a failed rank soon: its peers are blocked, and the coordinator acts only on its exit.
    if (lingered_ > (last_word_.has_failed() ? absl::Seconds(1) : kLingerLimit)) {
      Kill("it did not exit");
    }
    return;
  }
  if (std::exchange(progressed_, false)) return watch_.RecordBusy(elapsed);
  const ProgressWatch::Health health =
      watch_.Check(elapsed, SampleProcess(pid).value_or(ProcessSample()));
  SetHealth(health);
  if (health == ProgressWatch::Health::kFrozen) {
    Kill("it had been stopped for " + absl::FormatDuration(options_.silence));
  }
}

void Rank::ReportLines(std::vector<std::string> lines) {
  for (std::string& line : lines) {
    v1::RankReport report = NewReport();
    report.set_log(std::move(line));
    outbox_.Push(std::move(report));
  }
}

v1::RankReport Rank::NewReport() const {
  v1::RankReport report;
  *report.mutable_id() = id_;
  return report;
}

}  // namespace dsv::daemon
