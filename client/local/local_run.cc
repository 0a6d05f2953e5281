#include "client/local/local_run.h"

#include <absl/strings/str_cat.h>
#include <absl/time/clock.h>
#include <unistd.h>

#include <algorithm>
#include <deque>
#include <future>

#include "client/console.h"
#include "client/follow.h"
#include "client/format.h"
#include "client/job_client.h"
#include "client/local/interrupts.h"
#include "client/local/run_data.h"
#include "common/job/job_settings.h"
#include "common/job/program.h"
#include "common/run/run_layout.h"
#include "common/system/status_macros.h"

namespace dsv::client {
namespace {

namespace fs = std::filesystem;

constexpr std::chrono::milliseconds kPollInterval(100);

class LocalRun {
 public:
  LocalRun(const RunRequest& request, bool json)
      : request_(request), json_(json), folder_(request.spec.output()) {}

  absl::Status Run(const LocalDevices& devices) {
    DSV_ASSIGN_OR_RETURN(
        cluster_, LocalCluster::Start({.folder = folder_ / "cluster", .slurm = devices.nodes > 0}));
    DSV_ASSIGN_OR_RETURN(
        client_, JobClient::Create({.channel = cluster_->channel(), .patience = absl::Seconds(5)}));
    // Do this before any worker starts, or an earlier job that we may not want would start running.
    DSV_ASSIGN_OR_RETURN(const Continuation plan, LookAtEarlierJob());
    const bool resumes = plan.finished || plan.same_job || !plan.checkpoint.empty();
    if (!resumes) SayWhatStartsAfresh();
    DSV_RETURN_IF_ERROR(UpdateData(request_, resumes, json_));
    if (plan.finished) {
      Say(folder_.string() + " holds this run, finished; more --steps would take it further.");
      const bool known =
          earlier_ && earlier_->spec().output() == folder_ &&
          (earlier_->state() == v1::JOB_STATE_SUCCEEDED ||
           (earlier_->state() == v1::JOB_STATE_FAILED && !earlier_->divergence().empty()));
      return known ? FollowJob(*client_, earlier_->job_id(), json_) : absl::OkStatus();
    }
    if (!plan.same_job) DSV_RETURN_IF_ERROR(CancelEarlierJob());
    const v1::JobSpec spec = ChooseInputs(plan);
    DSV_RETURN_IF_ERROR(cluster_->StartWorkers(devices));
    Say("Running " + devices.ToString());
    Say(absl::StrCat("Coordinator ", cluster_->address(), ", dashboard ", cluster_->dashboard()));
    DSV_ASSIGN_OR_RETURN(const v1::Job job,
                         plan.same_job ? client_->Resume(earlier_->job_id()) : Submit(spec));
    return Attend(job.job_id());
  }

 private:
  void Say(const std::string& line) const { json_ ? PrintNotice(line) : PrintLine(line); }

  // Prints the changed settings for a fresh start. In a resumed run, the trainer prints them.
  void SayWhatStartsAfresh() const {
    if (!earlier_request_) return;
    Say(folder_.string() + " holds no checkpoint, so the run starts afresh.");
    for (const v1::SettingChange& change : ChangesBetween(*earlier_request_, request_)) {
      Say("Changed " + DescribeChange(change));
    }
  }

  // Decides how to continue, mainly from the run's folder. The cluster's database may have dropped
  // the earlier job, or may know the folder by the path that it had before a move.
  absl::StatusOr<Continuation> LookAtEarlierJob() {
    EarlierRun earlier;
    DSV_ASSIGN_OR_RETURN(earlier.request, LoadRunRequest(RequestFile(folder_)));
    earlier_request_ = earlier.request;
    DSV_ASSIGN_OR_RETURN(const RunContents contents, ReadRunFolder(folder_));
    if (!contents.checkpoints.empty()) {
      earlier.checkpoint.emplace().set_step(contents.checkpoints.back().step);
      earlier.checkpoint->set_path(contents.checkpoints.back().path);
    }
    DSV_ASSIGN_OR_RETURN(const std::vector<v1::Job> jobs, client_->List());
    // Find this run's latest job, since other jobs may have been submitted to the same cluster.
    const auto newest = std::ranges::find_if(jobs, [&](const v1::Job& job) {
      const std::string& output = job.spec().output();
      return output == folder_ || output == jobs.back().spec().output() ||
             (earlier.request && output == earlier.request->spec.output());
    });
    if (newest != jobs.end()) earlier.job = earlier_ = *newest;
    // If the last checkpoint is not linked yet, a job must still run to finish the link and
    // metrics.
    const bool unadopted = earlier.checkpoint && contents.linked_step != earlier.checkpoint->step();
    DSV_ASSIGN_OR_RETURN(Continuation plan, PlanContinuation(earlier, request_));
    if (plan.finished && unadopted) plan = {.checkpoint = earlier.checkpoint->path()};
    return plan;
  }

  absl::Status CancelEarlierJob() {
    if (!earlier_ || HasEnded(earlier_->state())) return absl::OkStatus();
    return client_->Cancel(earlier_->job_id()).status();
  }

  v1::JobSpec ChooseInputs(const Continuation& plan) const {
    v1::JobSpec spec = WithPreparedData(request_.spec);
    // The request already has the inherited keys. Inheriting again would restore any removed keys.
    spec.mutable_checkpoint()->set_inherit_settings(false);
    // If the user named one of this folder's checkpoints, keep it and let the coordinator check it.
    if (!plan.checkpoint.empty() &&
        !spec.checkpoint().resume_from().starts_with(folder_.string() + "/attempts/")) {
      spec.mutable_checkpoint()->set_resume_from(plan.checkpoint);
    }
    return spec;
  }

  absl::StatusOr<v1::Job> Submit(const v1::JobSpec& spec) {
    // A job that was killed with its cluster ends only when the new workers report no ranks for it.
    while (earlier_ && !HasEnded(earlier_->state())) {
      if (InterruptCount() > 0) return Interrupted();
      absl::SleepFor(absl::FromChrono(kPollInterval));
      DSV_ASSIGN_OR_RETURN(earlier_, client_->Get(earlier_->job_id()));
    }
    DSV_ASSIGN_OR_RETURN(v1::Job job, client_->Submit(spec));
    DSV_RETURN_IF_ERROR(SaveRunRequest(request_, RequestFile(folder_)));
    return job;
  }

  // Follows the job on another thread, while this thread watches the cluster and handles Ctrl-C.
  absl::Status Attend(const std::string& job_id) {
    std::future<absl::Status> outcome =
        std::async(std::launch::async, [&] { return FollowJob(*client_, job_id, json_); });
    // Print the logs of a user's own script, which may report nothing else.
    std::future<absl::Status> printing;
    if (IsProgram(request_.spec)) {
      printing = std::async(std::launch::async, [&] {
        return client_->Logs(job_id, true,
                             [&](const v1::LogLine& line) { Say(FormatLogLine(line)); });
      });
    }
    absl::Status trouble;
    while (trouble.ok() && outcome.wait_for(kPollInterval) != std::future_status::ready) {
      trouble = InterruptCount() > 0 ? Interrupted() : cluster_->Supervise();
      if (absl::IsCancelled(trouble)) trouble = PauseForInterrupt(job_id);
    }
    if (!trouble.ok()) {
      client_->Close();
      return trouble;
    }
    absl::Status status = outcome.get();
    if (!status.ok() && !absl::IsAborted(status)) client_->Close();
    if (!absl::IsAborted(status)) return status;
    if (!printing.valid()) PrintEndOfLog(job_id);
    // If training never started, restore the earlier request. Otherwise the rejected settings would
    // be stored as the run's, and could block a corrected command.
    const absl::StatusOr<v1::Job> job = client_->Get(job_id);
    if (job.ok() && !job->has_training() && earlier_request_) {
      SaveRunRequest(*earlier_request_, RequestFile(folder_)).IgnoreError();
    }
    return status;
  }

  // Returns OK if the job has ended on its own in the meantime.
  absl::Status PauseForInterrupt(const std::string& job_id) {
    absl::StatusOr<v1::Job> job = client_->Pause(job_id);
    if (absl::IsFailedPrecondition(job.status())) return absl::OkStatus();
    PrintNotice("Writing a checkpoint; Ctrl-C again stops without it.");
    // Workers can make their ranks save and stop even without a coordinator.
    if (!job.ok()) cluster_->RetireWorkers();
    while (job.ok() && job->state() == v1::JOB_STATE_STOPPING && InterruptCount() < 2) {
      absl::SleepFor(absl::FromChrono(kPollInterval));
      job = client_->Get(job_id);
    }
    if (job.ok() && HasEnded(job->state())) return absl::OkStatus();
    if (job.ok() && !job->stop_error().empty()) {
      PrintNotice("warning: no checkpoint was written: " + job->stop_error());
    }
    const bool saved = job.ok() && !job->checkpoints().empty();
    return absl::CancelledError(absl::StrCat(
        "Interrupted. The same command goes on",
        saved ? absl::StrCat(" from step ", job->checkpoints().rbegin()->step()) : " with this run",
        "."));
  }

  // Prints the last log lines now, because `dsv logs` stops working when the local cluster exits.
  void PrintEndOfLog(const std::string& job_id) {
    constexpr size_t kShown = 12;
    std::deque<std::string> lines;
    client_
        ->Logs(job_id, false,
               [&](const v1::LogLine& line) {
                 lines.push_back(FormatLogLine(line));
                 if (lines.size() > kShown) lines.pop_front();
               })
        .IgnoreError();
    for (const std::string& line : lines) PrintNotice(line);
  }

  const RunRequest& request_;
  const bool json_;
  const fs::path folder_;
  std::unique_ptr<LocalCluster> cluster_;
  std::unique_ptr<JobClient> client_;
  std::optional<RunRequest> earlier_request_;
  std::optional<v1::Job> earlier_;  // The latest earlier job that used the folder.
};

}  // namespace

absl::Status RunLocally(const RunRequest& request, const LocalDevices& devices, bool json) {
  CatchInterrupts();
  return LocalRun(request, json).Run(devices);
}

}  // namespace dsv::client
