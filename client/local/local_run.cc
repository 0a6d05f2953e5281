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
#include "common/install_paths.h"
#include "common/status_macros.h"

namespace dsv::client {
namespace {

namespace fs = std::filesystem;

constexpr std::chrono::milliseconds kPollInterval(100);

class LocalRun {
 public:
  LocalRun(const RunRequest& request, bool json)
      : request_(request), json_(json), folder_(request.spec.output()) {}

  absl::Status Run(const LocalDevices& devices) {
    DSV_ASSIGN_OR_RETURN(cluster_, LocalCluster::Start({.folder = folder_ / "cluster"}));
    DSV_ASSIGN_OR_RETURN(client_, JobClient::Create({.channel = {.address = cluster_->address()},
                                                     .patience = absl::Seconds(5)}));
    // Workers come only after this, or an earlier job would start before it was known to be wanted.
    DSV_ASSIGN_OR_RETURN(const Continuation plan, LookAtEarlierJob());
    if (plan.same_job && earlier_->state() == v1::JOB_STATE_SUCCEEDED) {
      Say(folder_.string() + " holds this run, finished; more --steps would take it further.");
      return FollowJob(*client_, earlier_->job_id(), json_);
    }
    v1::JobSpec spec = request_.spec;
    if (!plan.same_job) {
      DSV_RETURN_IF_ERROR(CancelEarlierJob());
      DSV_RETURN_IF_ERROR(ChooseInputs(plan, spec));
    }
    DSV_RETURN_IF_ERROR(cluster_->StartWorkers(devices));
    Say("Running " + devices.ToString());
    Say(absl::StrCat("Coordinator ", cluster_->address(), ", dashboard ", cluster_->dashboard()));
    DSV_ASSIGN_OR_RETURN(const v1::Job job,
                         plan.same_job ? client_->Resume(earlier_->job_id()) : Submit(spec));
    return Attend(job.job_id());
  }

 private:
  void Say(const std::string& line) const { json_ ? PrintNotice(line) : PrintLine(line); }

  fs::path RequestFile() const { return folder_ / "cluster" / "request.json"; }

  absl::StatusOr<Continuation> LookAtEarlierJob() {
    DSV_ASSIGN_OR_RETURN(const std::vector<v1::Job> jobs, client_->List());
    if (jobs.empty()) return Continuation{};
    // Others may have been submitted to this cluster while it ran, but never before the first.
    const auto newest = std::ranges::find(jobs, jobs.back().spec().output(),
                                          [](const v1::Job& job) { return job.spec().output(); });
    DSV_ASSIGN_OR_RETURN(earlier_, client_->Get(newest->job_id()));
    DSV_ASSIGN_OR_RETURN(const auto earlier_request, LoadRunRequest(RequestFile()));
    return PlanContinuation(*earlier_, earlier_request, request_);
  }

  absl::Status CancelEarlierJob() {
    if (!earlier_ || HasEnded(earlier_->state())) return absl::OkStatus();
    return client_->Cancel(earlier_->job_id()).status();
  }

  absl::Status ChooseInputs(const Continuation& plan, v1::JobSpec& spec) {
    if (!plan.checkpoint.empty()) {
      // The data stays as it was first prepared, whatever has happened to the videos since.
      spec.set_data(earlier_->spec().data());
      spec.mutable_checkpoint()->set_resume_from(plan.checkpoint);
      return absl::OkStatus();
    }
    if (IsPrepared(spec.data())) return absl::OkStatus();
    const std::string prepared = (folder_ / "data").string();
    std::vector<std::string> arguments = {spec.data(), "--out", prepared};
    std::ranges::copy(request_.prepare_options, std::back_inserter(arguments));
    DSV_ASSIGN_OR_RETURN(SpawnOptions command, PythonCommand("dsv.prepare", arguments));
    if (json_) command.descriptors[STDOUT_FILENO] = STDERR_FILENO;
    spec.set_data(prepared);
    return RunHelper(command);
  }

  absl::StatusOr<v1::Job> Submit(const v1::JobSpec& spec) {
    // A job that was killed with its cluster ends only once its workers have come back empty.
    while (earlier_ && !HasEnded(earlier_->state())) {
      if (InterruptCount() > 0) return Interrupted();
      absl::SleepFor(absl::FromChrono(kPollInterval));
      DSV_ASSIGN_OR_RETURN(earlier_, client_->Get(earlier_->job_id()));
    }
    DSV_ASSIGN_OR_RETURN(v1::Job job, client_->Submit(spec));
    DSV_RETURN_IF_ERROR(SaveRunRequest(request_, RequestFile()));
    return job;
  }

  // Follows the job on another thread, while this one looks after the cluster and Ctrl-C.
  absl::Status Attend(const std::string& job_id) {
    std::future<absl::Status> outcome =
        std::async(std::launch::async, [&] { return FollowJob(*client_, job_id, json_); });
    absl::Status trouble;
    while (trouble.ok() && outcome.wait_for(kPollInterval) != std::future_status::ready) {
      trouble = InterruptCount() > 0 ? PauseForInterrupt(job_id) : cluster_->Supervise();
    }
    if (!trouble.ok()) {
      client_->Close();
      return trouble;
    }
    absl::Status status = outcome.get();
    if (absl::IsAborted(status)) PrintEndOfLog(job_id);
    return status;
  }

  // Returns OK if the job ended of itself meanwhile.
  absl::Status PauseForInterrupt(const std::string& job_id) {
    absl::StatusOr<v1::Job> job = client_->Pause(job_id);
    if (absl::IsFailedPrecondition(job.status())) return absl::OkStatus();
    PrintNotice("Writing a checkpoint; Ctrl-C again stops without it.");
    while (job.ok() && job->state() == v1::JOB_STATE_STOPPING && InterruptCount() < 2) {
      absl::SleepFor(absl::FromChrono(kPollInterval));
      job = client_->Get(job_id);
    }
    if (job.ok() && HasEnded(job->state())) return absl::OkStatus();
    const bool saved = job.ok() && !job->checkpoints().empty();
    return absl::CancelledError(absl::StrCat(
        "Interrupted. The same command goes on",
        saved ? absl::StrCat(" from step ", job->checkpoints().rbegin()->step()) : " with this run",
        "."));
  }

  // The cluster is about to go, and `dsv logs` with it.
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
  std::optional<v1::Job> earlier_;  // The newest job that the folder held.
};

}  // namespace

absl::Status RunLocally(const RunRequest& request, const LocalDevices& devices, bool json) {
  CatchInterrupts();
  return LocalRun(request, json).Run(devices);
}

// A dataset may have a manifest.json of its own.
bool IsPrepared(const fs::path& data) {
  return ReadFile(data / "manifest.json").value_or("").find("\"dsv-prepared\"") !=
         std::string::npos;
}

}  // namespace dsv::client
