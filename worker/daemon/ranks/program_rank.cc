#include "worker/daemon/ranks/program_rank.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "worker/daemon/ranks/program_guard.h"

namespace dsv::daemon {

void ProgramRank::Record(const v1::TrainerEvent& event) {
  allowance_ -= (event.has_warning() ? 100 : 1) + static_cast<double>(event.ByteSizeLong()) / 1024;
  if (event.has_finished()) finished_step_ = event.finished().step();
  if (event.has_progress() && event.progress().activity() != v1::ACTIVITY_LOADING) {
    last_step_ = event.progress().step();
  }
}

void ProgramRank::Pass(absl::Duration elapsed) {
  const double earned = kReportsPerSecond * absl::ToDoubleSeconds(elapsed);
  allowance_ = std::min<double>(allowance_ + earned, kBurstReports);
  if (terminated_for_) *terminated_for_ += elapsed;
}

bool ProgramRank::AskToStop() {
  if (std::exchange(asked_to_stop_, true) || in_loop()) return false;
  terminated_for_ = absl::ZeroDuration();
  return true;
}

v1::RankExit ProgramRank::Outcome(const ExitStatus& status, const std::string& description,
                                  bool killed) const {
  v1::RankExit exit;
  if (finished_step_.value_or(job_steps_) < job_steps_) {
    exit.mutable_finished()->set_step(*finished_step_);  // The program saved and left its loop.
  } else if (terminated_for_) {
    // After SIGTERM, a nonzero exit code is not a failure, and code 0 does not mean completion.
    exit.mutable_finished()->set_step(0);
  } else if (killed || status.signal != 0) {
    exit.set_died(description);
  } else if (!status.ok()) {
    exit.mutable_failed()->set_message("the program " + description);
    exit.mutable_failed()->set_retryable(status.code != kCannotRunCode);
  } else if (in_loop()) {
    exit.mutable_failed()->set_message(
        absl::StrCat("the program exited with code 0 inside job.steps(), after ", *last_step_,
                     " of ", job_steps_, " steps; to end a job early, call job.finish()"));
  } else {
    exit.mutable_finished()->set_step(job_steps_);
  }
  return exit;
}

}  // namespace dsv::daemon
