#include "worker/train/checkpointer.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <chrono>
#include <thread>

#include "common/run/run_layout.h"
#include "common/run/run_locks.h"
#include "common/system/log.h"
#include "common/system/printable.h"
#include "worker/engine/agreement.h"
#include "worker/io/errors.h"

namespace dsv::trainer {
namespace {

using Seconds = std::chrono::duration<double>;

constexpr double kTickSeconds = 0.25;
constexpr double kFirstRestSeconds = 0.5;
constexpr double kLongestRestSeconds = 30;

}  // namespace

Checkpointer::Checkpointer(const v1::RankAssignment& assignment,
                           const attention::ProcessGroup& ranks, Channel& channel,
                           std::function<void(CheckpointWriter&)> save)
    : assignment_(assignment),
      ranks_(ranks),
      channel_(channel),
      save_(std::move(save)),
      writer_(std::filesystem::path(assignment.attempt_folder()) / "checkpoints", ranks),
      journal_(assignment.attempt_folder()),
      claim_(ClaimAttempt(assignment.attempt_folder())) {}

void Checkpointer::StartFrom(int64_t step) {
  step_ = saved_step_ = step;
  saved_at_ = std::chrono::steady_clock::now();
}

bool Checkpointer::overdue() const {
  const double limit = 60 * assignment_.spec().checkpoint().every_minutes();
  const double unsaved = Seconds(std::chrono::steady_clock::now() - saved_at_).count();
  return limit > 0 && unsaved + step_seconds_ > limit;
}

void Checkpointer::RecordStep(const v1::StepMetrics& step) {
  step_ = step.step();
  step_seconds_ = step.step_seconds();
  if (ranks_.rank() == 0) journal_.Add(step);
}

void Checkpointer::Start() {
  Finish();
  if (saved_step_ < step_) Persist([this] { StartWriter(); });
}

void Checkpointer::Finish() {
  if (writer_.started()) Persist([this] { FinishWriter(); });
}

void Checkpointer::AwaitFolder() {
  Persist([this] { CheckFolder(); });
}

// Checks the folder's token, since the path may now be another attempt's folder or a lost mount.
void Checkpointer::CheckFolder() {
  RunOnAllOrNone(ranks_, [&] {
    OrThrow(CheckAttemptFolder(assignment_.attempt_folder(), assignment_.folder_token()));
  });
}

void Checkpointer::StartWriter() {
  channel_.SendProgress(v1::ACTIVITY_SAVING);
  CheckFolder();
  RunOnAllOrNone(ranks_, [&] { OrThrow(journal_.Flush()); });
  save_(writer_);
  StartFrom(step_);
}

void Checkpointer::FinishWriter() {
  channel_.SendProgress(v1::ACTIVITY_SAVING);
  v1::TrainerEvent event;
  *event.mutable_checkpoint() = writer_.Finish();
  CheckFolder();
  if (ranks_.rank() != 0) return;
  LogInfo("checkpoint written", {{"path", event.checkpoint().path()}});
  channel_.Send(event);
}

void Checkpointer::Persist(const std::function<void()>& work) {
  std::string trouble;
  try {
    return work();
  } catch (const JobError& error) {
    if (assignment_.storage_patience_seconds() <= 0) throw;
    trouble = error.what();
  }
  const auto start = std::chrono::steady_clock::now();
  for (bool last_try = false; !last_try;) {
    ReportTrouble(trouble);
    const double waited = Seconds(std::chrono::steady_clock::now() - start).count();
    last_try = Rest(std::clamp(waited / 4, kFirstRestSeconds, kLongestRestSeconds),
                    waited > assignment_.storage_patience_seconds());
    try {
      StartWriter();
      FinishWriter();
      return ReportTrouble("");
    } catch (const JobError& error) {
      trouble = error.what();
    }
  }
  throw JobError(trouble, /*transient=*/true);
}

bool Checkpointer::Rest(double seconds, bool out_of_time) {
  // The ranks' clocks differ, so they also agree on when the wait is over.
  for (double rested = kTickSeconds;; rested += kTickSeconds) {
    channel_.SendProgress(v1::ACTIVITY_SAVING);
    std::this_thread::sleep_for(Seconds(kTickSeconds));
    const at::Tensor flags = at::tensor(std::vector<int>{
        stopping_ || out_of_time || channel_.StopIsRequested(), rested >= seconds});
    ranks_.AllReduce(flags, attention::Reduction::kMax).Wait();
    if (flags.any().is_nonzero()) return flags[0].is_nonzero();
  }
}

void Checkpointer::ReportTrouble(const std::string& trouble) {
  if (ranks_.rank() != 0) return;
  if (!trouble.empty()) LogWarning("waiting for storage", {{"reason", trouble}});
  v1::TrainerEvent event;
  event.set_storage_trouble(Printable(trouble));
  channel_.Send(event);
}

}  // namespace dsv::trainer
