#include "coordinator/api/metrics.h"

#include <algorithm>
#include <numeric>

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "common/rpc/metrics_page.h"
#include "common/system/status_macros.h"
#include "coordinator/store/job_record.h"

namespace dsv::coordinator {
namespace {

using rpc::MetricsPage;

void AddWorkers(const Membership& membership, MetricsPage& page) {
  std::map<std::string, int> workers = {
      {"ready", 0}, {"draining", 0}, {"lost", 0}, {"gone", 0}, {"set_aside", 0}};
  std::map<std::pair<std::string, std::string>, int> slots;
  for (const char* device : {"cpu", "gpu"}) slots[{device, "free"}] = slots[{device, "held"}] = 0;
  for (const auto& [id, member] : membership.members()) {
    ++workers[absl::AsciiStrToLower(
        absl::StripPrefix(v1::WorkerState_Name(member.state()), "WORKER_STATE_"))];
    if (member.lost) continue;
    const char* const device = member.AsNode().kind == v1::DEVICE_KIND_GPU ? "gpu" : "cpu";
    for (const SlotUse& slot : member.slots) ++slots[{device, slot.free() ? "free" : "held"}];
  }
  for (const auto& [state, count] : workers) {
    page.Gauge("workers", "Workers that the coordinator knows.", count, {{"state", state}});
  }
  for (const auto& [key, count] : slots) {
    page.Gauge("slots", "Slots of the workers that are not lost.", count,
               {{"device", key.first}, {"state", key.second}});
  }
}

void AddStep(const v1::StepMetrics& step, const MetricsPage::Labels& labels, MetricsPage& page) {
  page.Gauge("job_step", "The newest step.", step.step(), labels);
  page.Gauge("job_loss", "The newest step's loss.", step.loss(), labels);
  page.Gauge("job_learning_rate", "The newest step's learning rate.", step.learning_rate(), labels);
  for (const auto& [name, value] : step.metrics()) {
    MetricsPage::Labels named = labels;
    named["name"] = name;
    page.Gauge("job_metric", "What a program reported in its newest step.", value, named);
  }
  page.Gauge("job_density_ratio", "Keys attended over keys present, over all heads.",
             step.density(), labels);
  if (step.has_attention_error()) {
    page.Gauge("job_attention_error_ratio", "The relative error of sparse attention's output.",
               step.attention_error(), labels);
  }
  page.Gauge("job_saved_seconds", "What sparsity has saved so far, by estimate.",
             step.seconds_saved(), labels);
  page.Gauge("job_layout_version", "The layout that the newest step ran with.",
             step.layout_version(), labels);
  page.Gauge("job_step_seconds", "How long the newest step took.", step.step_seconds(), labels);
  if (step.step_seconds() > 0) {
    page.Gauge("job_tokens_per_second", "The newest step's throughput.",
               step.tokens() / step.step_seconds(), labels);
  }
  const auto& seconds = step.rank_attention_seconds();
  if (const double total = std::accumulate(seconds.begin(), seconds.end(), 0.0); total > 0) {
    page.Gauge("job_imbalance_ratio", "The slowest rank's attention compute over the mean.",
               *std::ranges::max_element(seconds) * seconds.size() / total, labels);
  }
}

void AddGradientCheck(const v1::GradientCheck& check, const MetricsPage::Labels& labels,
                      MetricsPage& page) {
  page.Gauge("job_gradient_cosine", "The newest cosine between the sparse and the dense gradient.",
             check.cosine(), labels);
  page.Gauge("job_prediction_distance_ratio",
             "The newest relative distance between the sparse and the dense prediction.",
             check.prediction_distance(), labels);
  if (check.has_target_cosine()) {
    page.Gauge("job_target_gradient_cosine", "The cosine that the job holds to.",
               check.target_cosine(), labels);
  }
}

void AddHeads(const v1::SparsitySnapshot& snapshot, const MetricsPage::Labels& labels,
              MetricsPage& page) {
  double total = 0;
  double least = 1;
  int heads = 0;
  for (const v1::BlockSparsity& block : snapshot.blocks()) {
    for (const v1::HeadSparsity& head : block.heads()) {
      total += head.kept_mass();
      least = std::min(least, head.kept_mass());
      ++heads;
    }
  }
  page.Gauge("job_kept_mass_ratio", "Attention mass on the selected keys, over all heads.",
             total / heads, labels);
  page.Gauge("job_least_kept_mass_ratio", "The lowest kept mass of any head.", least, labels);
}

void AddJob(const Job& job, MetricsPage& page) {
  const MetricsPage::Labels labels = {{"job_id", job.id()}};
  const v1::Job& shown = job.record().job();
  page.Gauge("job_attempt", "The job's present attempt.", shown.attempt(), labels);
  page.Gauge("job_ranks", "Ranks in that attempt.", shown.placements_size(), labels);
  page.Gauge("job_target_step", "The step at which the job ends.", job.spec().steps(), labels);
  page.Gauge("job_progress_timestamp_seconds",
             "When it last took a step, or was started for another reason than a fault.",
             absl::ToUnixSeconds(job.progress_time()), labels);
  page.Counter("job_restarts_total", "Faults that it has been restarted after.",
               job.record().restarts(), labels);
  if (shown.has_last_step()) AddStep(shown.last_step(), labels, page);
  if (shown.has_last_gradient_check()) AddGradientCheck(shown.last_gradient_check(), labels, page);
  if (job.training() == nullptr) return;
  if (const auto& snapshot = job.training()->layout_updater().snapshot()) {
    AddHeads(*snapshot, labels, page);
  }
}

void AddOpenJobs(const std::map<std::string, Job>& jobs, MetricsPage& page) {
  const int64_t now = absl::ToUnixSeconds(absl::Now());
  int64_t longest_wait = 0;
  int waiting_for_storage = 0;
  for (const auto& [id, job] : jobs) {
    const JobRecord& record = job.record();
    const bool queued = job.state() == v1::JOB_STATE_QUEUED;
    // Report jobs that await a restart too. A gap in a job's series would reset its alerts' timers.
    if (job.training() != nullptr || (queued && record.faults() > 0)) AddJob(job, page);
    waiting_for_storage += !record.job().storage_trouble().empty();
    const int64_t since = std::max(record.waiting_since(), record.job().create_time().seconds());
    if (queued) longest_wait = std::max(longest_wait, now - since);
  }
  page.Gauge("queue_longest_wait_seconds", "The longest wait of any queued job.", longest_wait);
  page.Gauge("jobs_waiting_for_storage", "Jobs that wait for their storage.", waiting_for_storage);
}

void AddTotals(const Totals& totals, MetricsPage& page) {
  page.Counter("steps_total", "Training steps recorded.", totals.steps);
  page.Counter("layouts_pushed_total", "Layouts pushed to jobs.", totals.layouts);
  page.Counter("attempt_faults_total", "Attempts lost to a fault that a restart may cure.",
               totals.faults);
  page.Counter("jobs_failed_total", "Jobs that failed.", totals.failed_jobs);
  page.Counter("preemptions_total", "Jobs stopped to make room for others.", totals.preemptions);
  page.Counter("workers_lost_total", "Workers that vanished without shutting down.",
               totals.lost_workers);
  page.Counter("reports_refused_total", "Trainers' reports that could not be true.",
               totals.refused_reports);
}

}  // namespace

absl::StatusOr<std::string> CollectMetrics(Leader* leader) {
  MetricsPage page("dsv-coordinator");
  page.Gauge("leader", "1 unless this coordinator is standing by.", leader != nullptr);
  if (leader == nullptr) return page.Serialize();
  DSV_ASSIGN_OR_RETURN(auto counts, leader->reader->CountJobs());
  for (int value = v1::JOB_STATE_QUEUED; value <= v1::JobState_MAX; ++value) {
    const auto state = static_cast<v1::JobState>(value);
    page.Gauge("jobs", "Jobs that are stored.", counts[state], {{"state", StateName(state)}});
  }
  DSV_RETURN_IF_ERROR(leader->loop.Inspect([&](Cluster& cluster) {
    AddWorkers(cluster.membership(), page);
    AddTotals(cluster.totals(), page);
    AddOpenJobs(cluster.open_jobs(), page);
  }));
  return page.Serialize();
}

}  // namespace dsv::coordinator
