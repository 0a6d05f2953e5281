// The commands that show or change a cluster's jobs and workers.

#include <absl/strings/str_join.h>
#include <absl/time/clock.h>

#include <algorithm>
#include <limits>

#include "client/commands/command.h"
#include "client/commands/model_choice.h"
#include "client/commands/parameters.h"
#include "client/console.h"
#include "client/follow.h"
#include "client/format.h"
#include "client/option_range.h"
#include "common/job/job_spec.h"
#include "common/run/sparsity_profile.h"
#include "common/system/files.h"
#include "common/system/status_macros.h"

namespace dsv::client {
namespace {

constexpr absl::Duration kPollInterval = absl::Milliseconds(200);

struct {
  rpc::ChannelOptions channel;
  std::string id;  // The job or the worker that the command is about.
  std::string file, request_id;
  JobOverrides overrides;
  std::optional<int64_t> limit, rank, step;
  bool json = false, wait = false, follow = false, dry_run = false;
  bool no_checkpoint = false, spec = false, heads = false;
} flags;

// Prints `message` under --json, and otherwise `lines`.
absl::Status Show(const google::protobuf::Message& message, const std::vector<std::string>& lines) {
  flags.json ? PrintJson(message) : PrintLines(lines);
  return absl::OkStatus();
}

absl::Status Watch(JobClient& client) { return FollowJob(client, flags.id, flags.json); }

absl::Status Submit(JobClient& client) {
  DSV_ASSIGN_OR_RETURN(v1::JobSpec spec, LoadJobFile(flags.file));
  DSV_RETURN_IF_ERROR(flags.overrides.Apply(spec));
  DSV_RETURN_IF_ERROR(SettleModel(spec));
  // Only check the completed spec. Send the original, so that the coordinator's defaults apply.
  DSV_RETURN_IF_ERROR(CompleteJobSpec(spec).status());
  DSV_ASSIGN_OR_RETURN(const v1::Job job, flags.dry_run ? client.Validate(spec)
                                                        : client.Submit(spec, flags.request_id));
  if (flags.dry_run) {
    spec = job.spec();
    // Omit the planned groups if the number of ranks may vary, or the printed file would be
    // invalid.
    if (!spec.scheduling().has_min_ranks()) spec.mutable_parallel()->MergeFrom(job.plan());
    return Show(job, JobFileLines(spec));
  }
  DSV_RETURN_IF_ERROR(Show(job, {job.job_id()}));
  return flags.follow ? FollowJob(client, job.job_id(), flags.json) : absl::OkStatus();
}

absl::Status List(JobClient& client) {
  DSV_RETURN_IF_ERROR(CheckRange("--limit", flags.limit, 1, std::numeric_limits<int>::max()));
  DSV_ASSIGN_OR_RETURN(const auto jobs, client.List(static_cast<int>(flags.limit.value_or(0))));
  v1::ListJobsResponse all;
  all.mutable_jobs()->Add(jobs.begin(), jobs.end());
  return Show(all, JobTable(jobs));
}

absl::Status Get(JobClient& client) {
  DSV_ASSIGN_OR_RETURN(const v1::Job job, client.Get(flags.id));
  return flags.spec ? Show(job.spec(), JobFileLines(job.spec())) : Show(job, JobDetails(job));
}

absl::Status Logs(JobClient& client) {
  DSV_ASSIGN_OR_RETURN(const v1::Job job, client.Get(flags.id));
  DSV_RETURN_IF_ERROR(CheckRange("--rank", flags.rank, 0, job.spec().parallel().ranks() - 1));
  return client.Logs(flags.id, flags.follow, [](const v1::LogLine& line) {
    if (flags.rank && line.rank() != *flags.rank) return;
    flags.json ? PrintJson(line) : PrintLine(FormatLogLine(line));
  });
}

absl::StatusOr<v1::JobSparsity> SparsityInFolder() {
  if (flags.step) {
    return Invalid(
        "--step needs a job's id, since a run's folder keeps only its last sparse profile");
  }
  const absl::StatusOr<v1::SparsitySnapshot> profile = ReadSparsityProfile(flags.id);
  if (absl::IsNotFound(profile.status())) {
    return absl::NotFoundError(flags.id +
                               " holds no profile of the heads. A run saves one with each "
                               "checkpoint that it writes under `attention: dsv`");
  }
  v1::JobSparsity sparsity;
  DSV_ASSIGN_OR_RETURN(*sparsity.mutable_snapshot(), profile);
  return sparsity;
}

absl::Status PrintHeads(const v1::SparsitySnapshot& snapshot) {
  if (snapshot.blocks().empty()) return absl::NotFoundError("no head has been profiled yet");
  std::vector<std::string> blocks;
  for (const v1::BlockSparsity& block : snapshot.blocks()) {
    std::vector<double> heads;
    for (const v1::HeadSparsity& head : block.heads()) heads.push_back(head.sparsity());
    blocks.push_back("[" + absl::StrJoin(heads, ", ") + "]");
  }
  PrintLine("[" + absl::StrJoin(blocks, ", ") + "]");
  return absl::OkStatus();
}

absl::Status Sparsity(JobClient& client) {
  DSV_RETURN_IF_ERROR(CheckRange("--step", flags.step, 1, std::numeric_limits<int64_t>::max()));
  const bool is_folder = flags.id.find('/') != std::string::npos || PathExists(flags.id);
  DSV_ASSIGN_OR_RETURN(
      const v1::JobSparsity sparsity,
      is_folder ? SparsityInFolder() : client.Sparsity(flags.id, flags.step.value_or(0)));
  return flags.heads ? PrintHeads(sparsity.snapshot()) : Show(sparsity, SparsityTables(sparsity));
}

// Prints the state that pausing, resuming or cancelling has left a job in.
absl::Status ShowChange(JobClient& client, absl::StatusOr<v1::Job> changed, bool saves) {
  DSV_ASSIGN_OR_RETURN(v1::Job job, std::move(changed));
  while (flags.wait && job.state() == v1::JOB_STATE_STOPPING) {
    absl::SleepFor(kPollInterval);
    DSV_ASSIGN_OR_RETURN(job, client.Get(flags.id));
  }
  DSV_RETURN_IF_ERROR(Show(job, {"Job " + job.job_id() + " " + StateName(job.state())}));
  if (!flags.wait || !saves || job.stop_error().empty()) return absl::OkStatus();
  return absl::AbortedError("the job stopped without a checkpoint: " + job.stop_error());
}

absl::Status Pause(JobClient& client) { return ShowChange(client, client.Pause(flags.id), true); }

absl::Status Resume(JobClient& client) {
  return ShowChange(client, client.Resume(flags.id), false);
}

absl::Status Cancel(JobClient& client) {
  if (!flags.no_checkpoint) return ShowChange(client, client.Cancel(flags.id), true);
  return ShowChange(client, client.CancelWithoutCheckpoint(flags.id), false);
}

absl::Status Delete(JobClient& client) {
  DSV_RETURN_IF_ERROR(client.Delete(flags.id));
  PrintLine(flags.json ? "{}" : "Job " + flags.id + " deleted");
  return absl::OkStatus();
}

absl::Status Workers(JobClient& client) {
  DSV_ASSIGN_OR_RETURN(const auto workers, client.Workers());
  v1::ListWorkersResponse all;
  all.mutable_workers()->Add(workers.begin(), workers.end());
  return Show(all, WorkerTable(workers));
}

absl::Status Drain(JobClient& client) {
  DSV_ASSIGN_OR_RETURN(v1::Worker worker, client.Drain(flags.id));
  const auto is_busy = [](const v1::Slot& slot) { return !slot.job_id().empty(); };
  while (flags.wait && std::ranges::any_of(worker.slots(), is_busy)) {
    absl::SleepFor(kPollInterval);
    DSV_ASSIGN_OR_RETURN(worker, client.Drain(flags.id));
  }
  return Show(worker, WorkerTable({worker}));
}

absl::Status Undrain(JobClient& client) {
  DSV_ASSIGN_OR_RETURN(const v1::Worker worker, client.Undrain(flags.id));
  return Show(worker, WorkerTable({worker}));
}

absl::Status WithAdvice(const absl::Status& status) {
  const char* advice = nullptr;
  if (absl::IsUnavailable(status)) {
    advice =
        "Start a coordinator with `dsv up`, or name another with --coordinator or "
        "DSV_COORDINATOR.\n"
        "If it uses TLS, you may need --tls-ca. If it is remote and has no TLS, add --insecure.";
  } else if (absl::IsUnauthenticated(status)) {
    advice = "Give a token with --token-file or DSV_TOKEN.";
  }
  if (advice == nullptr) return status;
  return {status.code(), absl::StrCat(status.message(), "\n", advice)};
}

std::function<absl::Status()> WithClient(absl::Status (*run)(JobClient&)) {
  return [run]() -> absl::Status {
    DSV_ASSIGN_OR_RETURN(const auto client, Connect(flags.channel));
    return WithAdvice(run(*client));
  };
}

}  // namespace

std::vector<Command> ClusterCommands() {
  const Parameter job = {"JOB", &flags.id, "",
                         "The job's id, as `dsv submit` and `dsv list` print it", true};
  const Parameter worker = {"WORKER", &flags.id, "", "The worker's id, as `dsv workers` prints it",
                            true};
  const Parameter wait = {"--wait", &flags.wait, "",
                          "If the job is stopping, wait until its ranks have exited"};
  std::vector<Command> commands = {
      {"submit",
       "Queue a job, and print its id",
       {{"FILE", &flags.file, "", "A job file; it needs only `data`, a prepared folder", true},
        {"--watch", &flags.follow, "", "Then follow it, as `dsv watch` does"},
        {"--dry-run", &flags.dry_run, "", "Print the job as it would run, but queue nothing"},
        {"--request-id", &flags.request_id, "ID",
         "Makes retries safe: submitting with the same ID queues no second job"}},
       {"dsv submit job.yaml --watch",
        "dsv submit job.yaml --set parallel.ranks=8 --set sparsity.density=0.1"},
       WithClient(Submit)},
      {"list",
       "List jobs, newest first",
       {{"--limit", &flags.limit, "N", "Only the newest N"}},
       {"dsv list --limit 10", "dsv list --json | jq -r '.jobs[].job_id'"},
       WithClient(List)},
      {"get",
       "Show one job",
       {job, {"--spec", &flags.spec, "", "Print only its job file, with the defaults filled in"}},
       {"dsv get JOB", "dsv get JOB --spec > job.yaml"},
       WithClient(Get)},
      {"watch",
       "Follow a job until it ends; Ctrl-C leaves it running",
       {job},
       {"dsv watch JOB && echo trained", "dsv watch JOB --json | jq '.step.loss // empty'"},
       WithClient(Watch)},
      {"logs",
       "Print what a job's ranks printed",
       {job,
        {"-f,--follow", &flags.follow, "", "Go on until the job ends"},
        {"--rank", &flags.rank, "N", "Only this rank's lines"}},
       {"dsv logs JOB", "dsv logs JOB --follow --rank 0"},
       WithClient(Logs)},
      {"sparsity",
       "Show how sparse and accurate each attention head is, and which ranks compute it",
       {{"JOB", &flags.id, "", "A job's id, or a run's folder", true},
        {"--step", &flags.step, "N", "Show the figures as of this step; needs a job's id"},
        {"--heads", &flags.heads, "", "Print only the sparsities, as `dsv plan` reads them"}},
       {"dsv sparsity run/", "dsv sparsity JOB --step 500",
        "dsv sparsity JOB --heads > heads.json"},
       WithClient(Sparsity)},
      {"pause",
       "Checkpoint a job and free its devices",
       {job, wait},
       {"dsv pause JOB"},
       WithClient(Pause)},
      {"resume",
       "Queue a paused or failed job again",
       {job, wait},
       {"dsv resume JOB"},
       WithClient(Resume)},
      {"cancel",
       "Checkpoint a job and end it for good",
       {job,
        wait,
        {"--no-checkpoint", &flags.no_checkpoint, "",
         "Kill its ranks at once, and lose the steps since its last checkpoint"}},
       {"dsv cancel JOB"},
       WithClient(Cancel)},
      {"delete",
       "Forget a job that has ended; its files stay",
       {job},
       {"dsv delete JOB"},
       WithClient(Delete)},
      {"workers",
       "List workers, their devices and the jobs on them",
       {},
       {"dsv workers"},
       WithClient(Workers)},
      {"drain",
       "Checkpoint and requeue a worker's jobs, and place no more there",
       {worker, {"--wait", &flags.wait, "", "Wait until the worker runs no jobs"}},
       {"dsv drain node-3 --wait"},
       WithClient(Drain)},
      {"undrain",
       "Let a worker that is drained, or set aside as faulty, take jobs again",
       {worker},
       {"dsv undrain node-3"},
       WithClient(Undrain)}};
  flags.overrides.AddParameters(commands.front());
  for (Command& command : commands) {
    command.parameters.push_back({"--json", &flags.json, "", "Print JSON"});
    std::ranges::copy(ConnectionParameters(flags.channel), std::back_inserter(command.parameters));
  }
  return commands;
}

}  // namespace dsv::client
