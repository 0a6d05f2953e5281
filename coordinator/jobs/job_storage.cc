#include "coordinator/jobs/job_storage.h"

#include <algorithm>
#include <limits>

#include "common/job/program.h"
#include "common/run/run_layout.h"
#include "coordinator/scheduling/path_roots.h"

namespace dsv::coordinator {
namespace {

constexpr absl::Duration kLongestPatience = absl::Minutes(10);

std::vector<std::string> StartPaths(const v1::JobSpec& spec) {
  return {spec.checkpoint().resume_from(), spec.lora().start_from(),
          spec.lora().start_from_low_noise()};
}

std::vector<std::string> HelperPaths(const v1::JobSpec& spec) {
  return {spec.lora().helper(), spec.lora().helper_low_noise()};
}

}  // namespace

void JobStorage::Survey(const std::string& token) {
  const v1::Job& job = record_.job();
  SurveyFolder survey{.previous_owner = record_.previous_owner(),
                      .earlier_attempts = record_.earlier_attempts(),
                      .has_folder = record_.has_folder(),
                      .has_trained = job.has_training(),
                      .resumes = !job.spec().checkpoint().resume_from().empty(),
                      .expects_checkpoints = !job.checkpoints().empty(),
                      .may_start_again = record_.checkpoints_gone(),
                      // Add 1 for a user's script, which is finished only when it exits, whatever
                      // it has saved.
                      .job_steps = job.spec().steps() + IsProgram(job.spec()),
                      .inputs = InputsOf(job.spec()),
                      .token = token,
                      .least_attempt = attempt().number};
  error_.clear();
  Ask(std::move(survey));
  survey_ = asked_;
}

void JobStorage::Begin(int64_t step) { Ask(BeginHistory{attempt(), step, retention()}); }

void JobStorage::Add(const v1::StepMetrics& step) { Ask(AddStep{attempt(), step, context_.wall}); }

void JobStorage::Save(v1::SparsitySnapshot profile, int experts) {
  Ask(SaveProfile{attempt(), std::move(profile), experts});
}

void JobStorage::Adopt(int64_t step) { Ask(AdoptCheckpoint{attempt(), step, retention()}); }

void JobStorage::TakeHolds() {
  const v1::Job& job = record_.job();
  if (record_.has_folder()) Ask(ClaimFolder{});
  if (job.checkpoints().empty()) Hold(StartPaths(job.spec()), true);
  Hold(HelperPaths(job.spec()), true);
}

void JobStorage::ReleaseStart() {
  Hold(StartPaths(record_.job().spec()), false);
  // Protect the helper LoRAs again, since they may be in the checkpoint that was just released.
  Hold(HelperPaths(record_.job().spec()), true);
}

void JobStorage::Hold(const std::vector<std::string>& paths, bool held) {
  for (const std::string& path : paths) {
    const auto checkpoint = EnclosingCheckpoint(path);
    if (checkpoint && !IsWithin(path, record_.job().spec().output())) {
      Ask(HoldCheckpoint{*checkpoint, held});
    }
  }
}

void JobStorage::Close() {
  Hold(StartPaths(record_.job().spec()), false);
  Hold(HelperPaths(record_.job().spec()), false);
  if (asked_ > 0) Ask(CloseFolder{});
}

bool JobStorage::Record(const FolderResult& result) {
  // A job that failed and was resumed may still get results of tasks from before it failed.
  if (result.ticket > asked_ || result.ticket <= answered_) return false;
  slowest_answer_ = std::max(slowest_answer_, context_.now - heard_at_);
  heard_at_ = context_.now;
  if (result.ticket >= survey_) error_ = std::string(result.status.message());
  if (result.status.ok() || result.ticket == survey_) answered_ = result.ticket;
  return result.ticket == survey_;
}

std::string JobStorage::Trouble() const {
  if (idle()) return "";
  if (!error_.empty()) return error_;
  const absl::Duration patience = std::clamp(2 * slowest_answer_, kPatience, kLongestPatience);
  return context_.now - heard_at_ > patience ? record_.job().spec().output() + " does not answer"
                                             : "";
}

Retention JobStorage::retention() const {
  const v1::JobSpec& spec = record_.job().spec();
  const int usual = spec.lora().rank() > 0 ? std::numeric_limits<int>::max() : 3;
  const int keep = spec.checkpoint().has_keep() ? spec.checkpoint().keep() : usual;
  return {keep, spec.checkpoint().every_steps(), spec.steps()};
}

void JobStorage::Ask(decltype(FolderTask::work) work) {
  if (idle()) heard_at_ = context_.now;
  if (asked_ == 0) answered_ = context_.last_ticket;
  asked_ = ++context_.last_ticket;
  context_.folder_tasks.push_back(
      {record_.job().job_id(), record_.job().spec().output(), asked_, std::move(work)});
}

AttemptFolderId JobStorage::attempt() const {
  return {record_.earlier_attempts() + record_.job().attempt(), record_.attempt().folder_token()};
}

}  // namespace dsv::coordinator
