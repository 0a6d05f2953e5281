#include "client/follow.h"

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include <algorithm>

#include "client/console.h"
#include "client/format.h"
#include "client/progress.h"
#include "common/job/program.h"
#include "common/system/status_macros.h"

namespace dsv::client {
namespace {

void PrintSummary(JobClient& client, const v1::Job& job, const Progress& progress) {
  std::vector<std::vector<std::string>> rows;
  const auto seconds = static_cast<double>(job.end_time().seconds() - job.start_time().seconds());
  // A user's program may end early, or report no step at all.
  const int64_t steps = IsProgram(job.spec()) ? progress.last_step() : job.spec().steps();
  rows.push_back(
      steps > 0
          ? std::vector<std::string>{"Steps", absl::StrCat(steps, " in ", FormatDuration(seconds))}
          : std::vector<std::string>{"Time", FormatDuration(seconds)});
  if (const auto loss = progress.LossSummary()) rows.push_back({"Loss", *loss});
  if (const auto gradient = progress.GradientSummary()) rows.push_back({"Gradient", *gradient});
  if (const auto sparsity = progress.SparsitySummary()) rows.push_back({"Sparsity", *sparsity});
  // The snapshot of step n gives the densities that step n + 1 uses.
  const absl::StatusOr<v1::JobSparsity> sparsity =
      client.Sparsity(job.job_id(), std::max<int64_t>(0, progress.last_sparse_step() - 1));
  if (sparsity.ok() && sparsity->snapshot().stage() == v1::STAGE_SPARSE) {
    rows.push_back({"Heads", SummarizeHeads(sparsity->snapshot())});
  }
  if (steps > 0) rows.push_back({"Metrics", job.spec().output() + "/metrics.jsonl"});
  if (!job.checkpoints().empty())
    rows.push_back({"Checkpoint", job.checkpoints().rbegin()->path()});
  for (const v1::Checkpoint& checkpoint : job.checkpoints()) {
    if (!checkpoint.best()) continue;
    rows.push_back(
        {"Best", absl::StrFormat("%s/best (step %d, validation loss %.4f)", job.spec().output(),
                                 checkpoint.step(), checkpoint.validation_loss())});
  }
  PrintLine("");
  PrintLines(AlignColumns(std::move(rows)));
}

}  // namespace

absl::Status FollowJob(JobClient& client, const std::string& job_id, bool json) {
  DSV_ASSIGN_OR_RETURN(v1::Job job, client.Get(job_id));
  Progress progress(job.job_id(), job.spec());
  const absl::Status watched = client.Watch(job_id, 0, [&](const v1::JobEvent& event) {
    if (json) return PrintJson(event);
    PrintLines(progress.Add(event));
    ShowStatus(progress.Bar());
  });
  ShowStatus("");
  DSV_RETURN_IF_ERROR(watched);

  DSV_ASSIGN_OR_RETURN(job, client.Get(job_id));
  if (job.state() != v1::JOB_STATE_SUCCEEDED) {
    return absl::AbortedError(absl::StrCat("job ", job.job_id(), " ", StateName(job.state()),
                                           job.state_reason().empty() ? "" : ": ",
                                           job.state_reason()));
  }
  if (!json) PrintSummary(client, job, progress);
  return absl::OkStatus();
}

}  // namespace dsv::client
