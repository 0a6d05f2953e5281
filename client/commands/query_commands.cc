// The commands that look at a cluster without changing it.

#include <absl/strings/str_join.h>

#include <filesystem>
#include <limits>

#include "client/commands/commands.h"
#include "client/commands/parameters.h"
#include "client/commands/remote_command.h"
#include "client/console.h"
#include "client/follow.h"
#include "client/format.h"
#include "client/option_range.h"
#include "common/run/sparsity_profile.h"
#include "common/system/status_macros.h"

namespace dsv::client {
namespace {

class ListCommand : public RemoteCommand {
  Usage DescribeOwn() override {
    return {"list",
            "List jobs, newest first",
            {{"--limit", &limit_, "N", "Only the newest N"}},
            {"dsv list --limit 10", "dsv list --json | jq -r '.jobs[].job_id'"}};
  }

  absl::Status RunWith(JobClient& client) override {
    DSV_RETURN_IF_ERROR(CheckRange("--limit", limit_, 1, std::numeric_limits<int>::max()));
    DSV_ASSIGN_OR_RETURN(const auto jobs, client.List(static_cast<int>(limit_.value_or(0))));
    v1::ListJobsResponse all;
    all.mutable_jobs()->Add(jobs.begin(), jobs.end());
    json() ? PrintJson(all) : PrintLines(JobTable(jobs));
    return absl::OkStatus();
  }

  std::optional<int64_t> limit_;
};

class GetCommand : public RemoteCommand {
  Usage DescribeOwn() override {
    return {"get",
            "Show one job",
            {JobParameter(job_id_),
             {"--spec", &spec_, "", "Print only its job file, with the defaults filled in"}},
            {"dsv get JOB", "dsv get JOB --spec > job.yaml"}};
  }

  absl::Status RunWith(JobClient& client) override {
    DSV_ASSIGN_OR_RETURN(const v1::Job job, client.Get(job_id_));
    if (!spec_) {
      json() ? PrintJson(job) : PrintLines(JobDetails(job));
    } else if (json()) {
      PrintJson(job.spec());
    } else {
      PrintLines(JobFileLines(job.spec()));
    }
    return absl::OkStatus();
  }

  std::string job_id_;
  bool spec_ = false;
};

class WatchCommand : public RemoteCommand {
  Usage DescribeOwn() override {
    return {"watch",
            "Follow a job until it ends; Ctrl-C leaves it running",
            {JobParameter(job_id_)},
            {"dsv watch JOB && echo trained", "dsv watch JOB --json | jq '.step.loss // empty'"}};
  }

  absl::Status RunWith(JobClient& client) override { return FollowJob(client, job_id_, json()); }

  std::string job_id_;
};

class LogsCommand : public RemoteCommand {
  Usage DescribeOwn() override {
    return {"logs",
            "Print what a job's ranks printed",
            {JobParameter(job_id_),
             {"-f,--follow", &follow_, "", "Go on until the job ends"},
             {"--rank", &rank_, "N", "Only this rank's lines"}},
            {"dsv logs JOB", "dsv logs JOB --follow --rank 0"}};
  }

  absl::Status RunWith(JobClient& client) override {
    DSV_ASSIGN_OR_RETURN(const v1::Job job, client.Get(job_id_));
    DSV_RETURN_IF_ERROR(CheckRange("--rank", rank_, 0, job.spec().parallel().ranks() - 1));
    return client.Logs(job_id_, follow_, [&](const v1::LogLine& line) {
      if (rank_ && line.rank() != *rank_) return;
      json() ? PrintJson(line) : PrintLine(FormatLogLine(line));
    });
  }

  std::string job_id_;
  bool follow_ = false;
  std::optional<int64_t> rank_;
};

class SparsityCommand : public RemoteCommand {
  Usage DescribeOwn() override {
    return {"sparsity",
            "Show each head's sparsity, density, error and kept mass, and the layout",
            {{"JOB", &job_, "", "A job's id, or a run's folder", true},
             {"--step", &step_, "N", "For a job's id: as of this step"},
             {"--heads", &heads_, "", "Print only the sparsities, as `dsv plan` reads them"}},
            {"dsv sparsity run/", "dsv sparsity JOB --step 500",
             "dsv sparsity JOB --heads > heads.json"}};
  }

  absl::Status RunWith(JobClient& client) override {
    DSV_RETURN_IF_ERROR(CheckRange("--step", step_, 1, std::numeric_limits<int64_t>::max()));
    std::error_code ignored;
    const bool is_folder = job_.find('/') != job_.npos || std::filesystem::exists(job_, ignored);
    DSV_ASSIGN_OR_RETURN(const v1::JobSparsity sparsity,
                         is_folder ? ReadFolder() : client.Sparsity(job_, step_.value_or(0)));
    if (heads_) return PrintHeads(sparsity.snapshot());
    json() ? PrintJson(sparsity) : PrintLines(SparsityTables(sparsity));
    return absl::OkStatus();
  }

  absl::StatusOr<v1::JobSparsity> ReadFolder() const {
    if (step_) {
      return absl::InvalidArgumentError(
          "--step needs a job's id, since a run's folder keeps only its last sparse profile");
    }
    const absl::StatusOr<v1::SparsitySnapshot> profile = ReadSparsityProfile(job_);
    if (absl::IsNotFound(profile.status())) {
      return absl::NotFoundError(job_ +
                                 " holds no profile of the heads. A run saves one with each "
                                 "checkpoint that it writes under `attention: dsv`");
    }
    v1::JobSparsity sparsity;
    DSV_ASSIGN_OR_RETURN(*sparsity.mutable_snapshot(), profile);
    return sparsity;
  }

  static absl::Status PrintHeads(const v1::SparsitySnapshot& snapshot) {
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

  std::string job_;
  std::optional<int64_t> step_;
  bool heads_ = false;
};

class WorkersCommand : public RemoteCommand {
  Usage DescribeOwn() override {
    return {"workers", "List workers, their devices and the jobs on them", {}, {"dsv workers"}};
  }

  absl::Status RunWith(JobClient& client) override {
    DSV_ASSIGN_OR_RETURN(const auto workers, client.Workers());
    v1::ListWorkersResponse all;
    all.mutable_workers()->Add(workers.begin(), workers.end());
    json() ? PrintJson(all) : PrintLines(WorkerTable(workers));
    return absl::OkStatus();
  }
};

}  // namespace

std::unique_ptr<Command> MakeListCommand() { return std::make_unique<ListCommand>(); }
std::unique_ptr<Command> MakeGetCommand() { return std::make_unique<GetCommand>(); }
std::unique_ptr<Command> MakeWatchCommand() { return std::make_unique<WatchCommand>(); }
std::unique_ptr<Command> MakeLogsCommand() { return std::make_unique<LogsCommand>(); }
std::unique_ptr<Command> MakeSparsityCommand() { return std::make_unique<SparsityCommand>(); }
std::unique_ptr<Command> MakeWorkersCommand() { return std::make_unique<WorkersCommand>(); }

}  // namespace dsv::client
