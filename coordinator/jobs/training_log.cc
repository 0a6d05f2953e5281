#include "coordinator/jobs/training_log.h"

#include "absl/strings/str_cat.h"
#include "common/run/sparsity_profile.h"
#include "coordinator/jobs/report_checks.h"
#include "coordinator/jobs/suspects.h"
#include "coordinator/store/job_record.h"
#include "models/presets.h"

namespace dsv::coordinator {
namespace {

// After the coordinator restarts, it writes the steps among this many recent events to the output
// folder again. Any earlier steps that the folder lacks are filled in at the next checkpoint.
constexpr int64_t kRepeatedEvents = 512;
constexpr int64_t kMaxRefusalWarnings = 20;  // The limit is per attempt.

void Announce(const v1::Checkpoint& checkpoint, JobRecord& record, JobContext& context) {
  record.set_faults(0);
  record.set_lenient_hangs(false);
  v1::JobEvent event;
  *event.mutable_checkpoint() = checkpoint;
  context.Emit(record, std::move(event));
}

}  // namespace

TrainingLog::TrainingLog(JobRecord& record, JobContext& context, JobStorage& storage)
    : record_(record), context_(context), storage_(storage), layout_updater_(record, context) {
  if (!record.attempt().training()) return;
  const v1::Job& job = record.job();
  storage.Begin(job.training().resumed_step());
  for (const v1::JobEvent& event :
       context.store.EventsAfter(job.job_id(), record.last_event() - kRepeatedEvents)) {
    if (event.has_step() && event.attempt() == job.attempt()) storage.Add(event.step());
  }
  if (!job.checkpoints().empty()) storage.Adopt(job.checkpoints().rbegin()->step());
}

absl::Status TrainingLog::Record(const v1::TrainerEvent& event) {
  if (abandoned_) return absl::OkStatus();
  if (const absl::Status status = CheckTrainerEvent(event, record_); !status.ok()) {
    ++context_.totals.refused_reports;
    const std::string& kind = event.GetDescriptor()->FindFieldByNumber(event.event_case())->name();
    if (++refusals_ <= kMaxRefusalWarnings) {
      context_.Warn(
          record_,
          absl::StrCat("a ", kind, " report was ignored: ", status.message(),
                       refusals_ == kMaxRefusalWarnings ? " (no more of these are shown)" : ""));
    }
  } else if (event.has_started()) {
    return RecordStarted(event.started());
  } else if (event.has_step()) {
    RecordStep(event.step());
  } else if (event.has_sparsity()) {
    context_.store.AddSnapshot(record_, event.sparsity());
    layout_updater_.RecordSnapshot(event.sparsity());
    if (ReplacesProfile(profile_, event.sparsity(), TrainedExperts(ModelOf(record_)))) {
      profile_ = event.sparsity();
    }
  } else if (event.has_checkpoint()) {
    Adopt(event.checkpoint());
  } else if (event.has_sample()) {
    v1::JobEvent sample;
    *sample.mutable_sample() = event.sample();
    context_.Emit(record_, std::move(sample));
  } else if (event.has_warning()) {
    context_.Warn(record_, event.warning());
  } else if (event.has_storage_trouble()) {
    storage_trouble_ = event.storage_trouble();
  } else if (const v1::LayoutRefused& refused = event.layout_refused();
             refused.version() > record_.job().last_step().layout_version()) {
    // Warn only about layouts newer than the one in use. A layout that was sent twice is refused
    // too, but harmlessly.
    context_.Warn(record_,
                  absl::StrCat("layout ", refused.version(), " was refused: ", refused.reason()));
  }
  return absl::OkStatus();
}

absl::Status TrainingLog::RecordStarted(const v1::TrainingStarted& started) {
  v1::Job& job = *record_.mutable_job();
  if (!job.checkpoints().empty() && started.resumed_step() < job.checkpoints(0).step()) {
    abandoned_ = true;
    return absl::DataLossError(
        absl::StrCat("the ranks could use none of the checkpoints in ", job.spec().output(),
                     ", and were stopped from going back to step ", started.resumed_step()));
  }
  record_.mutable_attempt()->set_training(true);
  *job.mutable_training() = started;
  if (!record_.has_calibration() && started.has_calibration()) {
    *record_.mutable_calibration() = started.calibration();
  }
  v1::JobEvent event;
  *event.mutable_started() = started;
  context_.Emit(record_, std::move(event));

  // The ranks skipped any later checkpoints because they are damaged. Their files stay until
  // training reaches those steps again.
  auto& checkpoints = *job.mutable_checkpoints();
  for (; !checkpoints.empty() && checkpoints.rbegin()->step() > started.resumed_step();
       checkpoints.RemoveLast()) {
    context_.Warn(record_,
                  absl::StrCat("the checkpoint ", checkpoints.rbegin()->path(),
                               " could not be used; resuming from step ", started.resumed_step()));
  }
  storage_.Begin(started.resumed_step());
  return absl::OkStatus();
}

void TrainingLog::RecordStep(const v1::StepMetrics& step) {
  v1::Job& job = *record_.mutable_job();
  *job.mutable_last_step() = step;
  if (step.has_gradient_check()) {
    *job.mutable_last_gradient_check() = step.gradient_check();
  } else if (step.stage() != v1::STAGE_SPARSE) {
    job.clear_last_gradient_check();
  }
  v1::JobEvent event;
  *event.mutable_step() = step;
  context_.Emit(record_, std::move(event));
  ++context_.totals.steps;
  storage_.Add(step);
  // A database restored from a backup may have missed the attempt's start and its newer layouts.
  record_.mutable_attempt()->set_training(true);
  record_.set_last_layout(std::max(record_.last_layout(), step.layout_version()));
  if (step.step() > record_.furthest_step()) {
    record_.set_furthest_step(step.step());
    ExcludeAvoidedWorkers(record_, context_);
  }

  layout_updater_.RecordStep(step);
  double seconds = 0;
  for (const v1::StepMetrics& recent : layout_updater_.recent_steps())
    seconds += recent.step_seconds();
  job.set_seconds_left(seconds / layout_updater_.recent_steps().size() *
                       (job.spec().steps() - step.step()));
}

void TrainingLog::Adopt(const v1::Checkpoint& checkpoint) {
  auto& checkpoints = *record_.mutable_job()->mutable_checkpoints();
  // A job that stops just after a checkpoint reports that checkpoint again.
  if (!checkpoints.empty() && checkpoints.rbegin()->step() >= checkpoint.step()) return;
  *checkpoints.Add() = checkpoint;
  Announce(checkpoint, record_, context_);
  ExcludeAvoidedWorkers(record_, context_);
  record_.clear_suspects();
  if (!profile_.blocks().empty()) storage_.Save(profile_, TrainedExperts(ModelOf(record_)));
  storage_.Adopt(checkpoint.step());
  if (checkpoints.size() == 1) storage_.ReleaseStart();
}

void ListCheckpoints(const std::vector<v1::Checkpoint>& found, JobRecord& record,
                     JobContext& context) {
  auto& listed = *record.mutable_job()->mutable_checkpoints();
  const int64_t known = listed.empty() ? 0 : listed.rbegin()->step();
  listed.Assign(found.begin(), found.end());
  // A new job emits no event for checkpoints that an earlier job wrote.
  const bool ran = record.has_folder() || record.job().has_training();
  if (ran && !found.empty() && found.back().step() > known) Announce(found.back(), record, context);
}

}  // namespace dsv::coordinator
