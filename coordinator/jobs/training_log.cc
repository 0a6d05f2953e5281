#include "coordinator/jobs/training_log.h"

#include "absl/strings/str_cat.h"
#include "coordinator/jobs/report_checks.h"

namespace dsv::coordinator {

TrainingLog::TrainingLog(JobRecord& record, JobContext& context)
    : record_(record),
      context_(context),
      folder_(record.job().spec().output()),
      balancer_(record, context),
      last_step_time_(context.now) {}

void TrainingLog::Record(const v1::TrainerEvent& event) {
  if (const absl::Status status = CheckTrainerEvent(event, record_); !status.ok()) {
    ++context_.totals.refused_reports;
    const std::string& kind = event.GetDescriptor()->FindFieldByNumber(event.event_case())->name();
    context_.Warn(record_, absl::StrCat("a ", kind, " report was ignored: ", status.message()));
  } else if (event.has_started()) {
    RecordStarted(event.started());
  } else if (event.has_step()) {
    RecordStep(event.step());
  } else if (event.has_sparsity()) {
    context_.store.AddSnapshot(record_, event.sparsity());
    balancer_.RecordSnapshot(event.sparsity());
  } else if (event.has_checkpoint()) {
    Adopt(event.checkpoint());
  } else if (event.has_sample()) {
    v1::JobEvent sample;
    *sample.mutable_sample() = event.sample();
    context_.Emit(record_, std::move(sample));
  } else if (event.has_warning()) {
    context_.Warn(record_, event.warning());
  } else if (const v1::LayoutRefused& refused = event.layout_refused();
             refused.version() > record_.job().last_step().layout_version()) {
    // A layout that was pushed twice is refused as stale, which is no news.
    context_.Warn(record_,
                  absl::StrCat("layout ", refused.version(), " was refused: ", refused.reason()));
  }
}

void TrainingLog::RecordStarted(const v1::TrainingStarted& started) {
  v1::Job& job = *record_.mutable_job();
  record_.mutable_attempt()->set_training(true);
  *job.mutable_training() = started;
  if (!record_.has_calibration() && started.has_calibration()) {
    *record_.mutable_calibration() = started.calibration();
  }
  v1::JobEvent event;
  *event.mutable_started() = started;
  context_.Emit(record_, std::move(event));

  // The ranks passed these over as damaged. Their files stay, for a person to look at.
  auto& checkpoints = *job.mutable_checkpoints();
  const int adopted = checkpoints.size();
  for (; !checkpoints.empty() && checkpoints.rbegin()->step() > started.resumed_step();
       checkpoints.RemoveLast()) {
    context_.Warn(record_,
                  absl::StrCat("the checkpoint ", checkpoints.rbegin()->path(),
                               " could not be used; going on from step ", started.resumed_step()));
  }
  if (checkpoints.size() < adopted && !checkpoints.empty()) {
    NoteWrite(folder_.LinkCheckpoint(checkpoints.rbegin()->path()));
  }
  NoteWrite(folder_.RewindTo(started.resumed_step()));
  last_step_time_ = context_.now;
}

void TrainingLog::RecordStep(const v1::StepMetrics& step) {
  v1::Job& job = *record_.mutable_job();
  *job.mutable_last_step() = step;
  v1::JobEvent event;
  *event.mutable_step() = step;
  context_.Emit(record_, std::move(event));
  ++context_.totals.steps;
  last_step_time_ = context_.now;
  NoteWrite(folder_.AddStep(step, context_.now));

  balancer_.RecordStep(step);
  double seconds = 0;
  for (const v1::StepMetrics& recent : balancer_.recent_steps()) seconds += recent.step_seconds();
  job.set_seconds_left(seconds / balancer_.recent_steps().size() *
                       (job.spec().steps() - step.step()));
}

void TrainingLog::Adopt(const v1::Checkpoint& checkpoint) {
  auto& checkpoints = *record_.mutable_job()->mutable_checkpoints();
  // A job that stops where it has just checkpointed needs no second copy.
  if (!checkpoints.empty() && checkpoints.rbegin()->step() >= checkpoint.step()) return;
  *checkpoints.Add() = checkpoint;
  record_.set_faults(0);
  v1::JobEvent event;
  *event.mutable_checkpoint() = checkpoint;
  context_.Emit(record_, std::move(event));
  NoteWrite(folder_.LinkCheckpoint(checkpoint.path()));

  while (checkpoints.size() > record_.job().spec().checkpoint().keep()) {
    if (checkpoints[0].path() != checkpoint.path()) {
      context_.expired_checkpoints.push_back(checkpoints[0].path());
    }
    checkpoints.erase(checkpoints.begin());
  }
}

void TrainingLog::NoteWrite(const absl::Status& status) {
  if (!status.ok() && !std::exchange(write_failed_, true)) {
    context_.Warn(record_, absl::StrCat("the run's folder is incomplete: ", status.message()));
  }
}

}  // namespace dsv::coordinator
