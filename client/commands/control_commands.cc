// The commands that change a cluster's jobs and workers.

#include <absl/time/clock.h>

#include <algorithm>

#include "client/commands/commands.h"
#include "client/commands/model_choice.h"
#include "client/commands/parameters.h"
#include "client/commands/remote_command.h"
#include "client/console.h"
#include "client/follow.h"
#include "client/format.h"
#include "common/job/job_spec.h"
#include "common/system/status_macros.h"

namespace dsv::client {
namespace {

constexpr absl::Duration kPollInterval = absl::Milliseconds(200);

class SubmitCommand : public RemoteCommand {
  Usage DescribeOwn() override {
    Usage usage{
        "submit",
        "Queue a job, and print its id",
        {{"FILE", &file_, "", "A job file; it needs only `data`, a prepared folder", true},
         {"--watch", &watch_, "", "Then follow it, as `dsv watch` does"},
         {"--dry-run", &dry_run_, "", "Print the job as it would run, but queue nothing"},
         {"--request-id", &request_id_, "ID", "Submitting one ID again queues no second job"}},
        {"dsv submit job.yaml --watch",
         "dsv submit job.yaml --set parallel.ranks=8 --set sparsity.density=0.1"}};
    overrides_.AddParameters(usage);
    return usage;
  }

  absl::Status RunWith(JobClient& client) override {
    DSV_ASSIGN_OR_RETURN(v1::JobSpec spec, LoadJobFile(file_));
    DSV_RETURN_IF_ERROR(overrides_.Apply(spec));
    DSV_RETURN_IF_ERROR(SettleModel(spec));
    // The spec travels as it was written, so that the coordinator's defaults apply.
    DSV_RETURN_IF_ERROR(CompleteJobSpec(spec).status());
    DSV_ASSIGN_OR_RETURN(const v1::Job job,
                         dry_run_ ? client.Validate(spec) : client.Submit(spec, request_id_));
    if (json()) {
      PrintJson(job);
    } else {
      v1::JobSpec planned = job.spec();
      // An elastic job has no single mesh, and the printed file must remain one that can be
      // submitted.
      if (!planned.scheduling().has_min_ranks()) planned.mutable_parallel()->MergeFrom(job.plan());
      PrintLines(dry_run_ ? JobFileLines(planned) : std::vector{job.job_id()});
    }
    return watch_ && !dry_run_ ? FollowJob(client, job.job_id(), json()) : absl::OkStatus();
  }

  std::string file_;
  std::string request_id_;
  bool watch_ = false;
  bool dry_run_ = false;
  JobOverrides overrides_;
};

class ChangeJobCommand : public RemoteCommand {
 public:
  using Change = absl::StatusOr<v1::Job> (JobClient::*)(const std::string&);

  ChangeJobCommand(std::string name, std::string summary, Change change)
      : name_(std::move(name)), summary_(std::move(summary)), change_(change) {}

 private:
  Usage DescribeOwn() override {
    Usage usage{name_,
                summary_,
                {JobParameter(job_id_),
                 {"--wait", &wait_, "", "Return only once it is no longer stopping"}},
                {"dsv " + name_ + " JOB"}};
    if (change_ == &JobClient::Cancel) {
      usage.parameters.push_back(
          {"--no-checkpoint", &no_checkpoint_, "",
           "Kill its ranks at once, and lose the steps since its last checkpoint"});
    }
    return usage;
  }

  absl::Status RunWith(JobClient& client) override {
    const Change change = no_checkpoint_ ? &JobClient::CancelWithoutCheckpoint : change_;
    DSV_ASSIGN_OR_RETURN(v1::Job job, (client.*change)(job_id_));
    while (wait_ && job.state() == v1::JOB_STATE_STOPPING) {
      absl::SleepFor(kPollInterval);
      DSV_ASSIGN_OR_RETURN(job, client.Get(job_id_));
    }
    json() ? PrintJson(job) : PrintLine("Job " + job.job_id() + " " + StateName(job.state()));
    const bool saves = change == &JobClient::Pause || change == &JobClient::Cancel;
    if (!wait_ || !saves || job.stop_error().empty()) return absl::OkStatus();
    return absl::AbortedError("the job stopped without a checkpoint: " + job.stop_error());
  }

  const std::string name_;
  const std::string summary_;
  const Change change_;
  std::string job_id_;
  bool wait_ = false;
  bool no_checkpoint_ = false;
};

class DeleteCommand : public RemoteCommand {
  Usage DescribeOwn() override {
    return {"delete",
            "Forget a job that has ended; its files stay",
            {JobParameter(job_id_)},
            {"dsv delete JOB"}};
  }

  absl::Status RunWith(JobClient& client) override {
    DSV_RETURN_IF_ERROR(client.Delete(job_id_));
    PrintLine(json() ? "{}" : "Job " + job_id_ + " deleted");
    return absl::OkStatus();
  }

  std::string job_id_;
};

Parameter WorkerParameter(std::string& worker_id) {
  return {"WORKER", &worker_id, "", "The worker's id, as `dsv workers` prints it", true};
}

class DrainCommand : public RemoteCommand {
  Usage DescribeOwn() override {
    return {
        "drain",
        "Checkpoint and requeue a worker's jobs, and place no more there",
        {WorkerParameter(worker_id_), {"--wait", &wait_, "", "Return only once it runs nothing"}},
        {"dsv drain node-3 --wait"}};
  }

  absl::Status RunWith(JobClient& client) override {
    DSV_ASSIGN_OR_RETURN(v1::Worker worker, client.Drain(worker_id_));
    const auto is_busy = [](const v1::Slot& slot) { return !slot.job_id().empty(); };
    while (wait_ && std::ranges::any_of(worker.slots(), is_busy)) {
      absl::SleepFor(kPollInterval);
      DSV_ASSIGN_OR_RETURN(worker, client.Drain(worker_id_));
    }
    json() ? PrintJson(worker) : PrintLines(WorkerTable({worker}));
    return absl::OkStatus();
  }

  std::string worker_id_;
  bool wait_ = false;
};

class UndrainCommand : public RemoteCommand {
  Usage DescribeOwn() override {
    return {"undrain",
            "Let a worker that is drained or set aside take jobs again",
            {WorkerParameter(worker_id_)},
            {"dsv undrain node-3"}};
  }

  absl::Status RunWith(JobClient& client) override {
    DSV_ASSIGN_OR_RETURN(const v1::Worker worker, client.Undrain(worker_id_));
    json() ? PrintJson(worker) : PrintLines(WorkerTable({worker}));
    return absl::OkStatus();
  }

  std::string worker_id_;
};

}  // namespace

std::unique_ptr<Command> MakeSubmitCommand() { return std::make_unique<SubmitCommand>(); }
std::unique_ptr<Command> MakeDeleteCommand() { return std::make_unique<DeleteCommand>(); }
std::unique_ptr<Command> MakeDrainCommand() { return std::make_unique<DrainCommand>(); }
std::unique_ptr<Command> MakeUndrainCommand() { return std::make_unique<UndrainCommand>(); }

std::unique_ptr<Command> MakeCancelCommand() {
  return std::make_unique<ChangeJobCommand>("cancel", "Checkpoint a job and end it for good",
                                            &JobClient::Cancel);
}

std::unique_ptr<Command> MakePauseCommand() {
  return std::make_unique<ChangeJobCommand>("pause", "Checkpoint a job and free its devices",
                                            &JobClient::Pause);
}

std::unique_ptr<Command> MakeResumeCommand() {
  return std::make_unique<ChangeJobCommand>("resume", "Queue a paused or failed job again",
                                            &JobClient::Resume);
}

}  // namespace dsv::client
