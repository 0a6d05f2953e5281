#include "coordinator/jobs/report_checks.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "common/system/status_macros.h"
#include "coordinator/scheduling/path_roots.h"
#include "coordinator/store/job_record.h"
#include "planner/live/request_check.h"

namespace dsv::coordinator {
namespace {

constexpr double kFinite = std::numeric_limits<double>::max();
constexpr double kWhole = 1.01;  // The limit for fractions, which may exceed 1 by rounding.
constexpr int kMaxKeyUnions = 32;
constexpr size_t kMaxPathBytes = 4096;
constexpr int kMaxMetrics = 64;
constexpr size_t kMaxMetricNameBytes = 64;
// Limits the reports of a user's script, which are kept in memory. Sparsity snapshots are exempt.
constexpr size_t kMaxReportBytes = 32 << 10;
constexpr size_t kMaxReportBytesPerRank = 16;

absl::Status CheckMetricName(const std::string& name) {
  const auto allowed = [](char letter) {
    return absl::ascii_isalnum(letter) ||
           std::string_view("_./-").find(letter) != std::string::npos;
  };
  if (!name.empty() && name.size() <= kMaxMetricNameBytes && std::ranges::all_of(name, allowed)) {
    return absl::OkStatus();
  }
  return Invalid("a metric is called '", name.substr(0, kMaxMetricNameBytes), "'; allowed: 1 to ",
                 kMaxMetricNameBytes, " ASCII letters, digits and the characters _ . / -");
}

// Records an error for the first value that is out of range. NaN is always out of range.
class Checker {
 public:
  void Range(const char* name, double value, double least, double most) {
    if (status_.ok() && !(value >= least && value <= most)) {
      status_ =
          Invalid(name, " is ", value, "; allowed: ", least, most == kFinite ? " or more" : " to ",
                  most == kFinite ? "" : absl::StrCat(most));
    }
  }
  void Amount(const char* name, double value) { Range(name, value, 0, kFinite); }
  void Share(const char* name, double value) { Range(name, value, 1 - kWhole, kWhole); }

  void Within(const std::string& path, const std::string& folder) {
    const std::filesystem::path normal = std::filesystem::path(path).lexically_normal();
    if (status_.ok() && (path.size() > kMaxPathBytes || path.find('\0') != std::string::npos ||
                         !IsWithin(normal, folder) || IsWithin(folder, normal))) {
      status_ =
          Invalid("path is ", path.substr(0, kMaxPathBytes), "; allowed: one inside ", folder);
    }
  }

  void Add(const absl::Status& status) { status_.Update(status); }
  const absl::Status& status() const { return status_; }

 private:
  absl::Status status_;
};

void CheckStarted(const v1::TrainingStarted& started, const JobRecord& record, Checker& check) {
  check.Range("resumed_step", started.resumed_step(), 0, kFinite);
  if (started.has_attention()) {
    check.Add(planner::CheckShape(started.attention(), record.attempt().ranks_size()));
  }
  check.Amount("max_tokens", started.max_tokens());
  const v1::LinkSpeeds& links = started.links();
  check.Amount("a link's speed", links.intra_node_bytes_per_second());
  check.Amount("a link's speed", links.inter_node_bytes_per_second());
  check.Amount("the links' latency", links.latency_seconds());
  const v1::Calibration& costs = started.calibration();
  for (const double cost : {costs.dense_seconds_per_pair(), costs.sparse_seconds_per_pair(),
                            costs.selection_seconds_per_pair(), costs.sparse_seconds_per_query(),
                            costs.sparse_seconds_per_key(), costs.dense_above()}) {
    check.Amount("a calibrated cost", cost);
  }
}

void CheckStep(const v1::StepMetrics& step, const JobRecord& record, Checker& check) {
  check.Range("step", step.step(), 1, record.job().spec().steps());
  check.Range("stage", step.stage(), v1::STAGE_DENSE, v1::STAGE_SPARSE);
  if (!step.skipped()) check.Amount("the size of the loss", std::abs(step.loss()));
  check.Range("the number of named metrics", step.metrics_size(), 0, kMaxMetrics);
  for (const auto& [name, value] : step.metrics()) {
    check.Add(CheckMetricName(name));
    check.Amount("the size of a named metric", std::abs(value));
  }
  check.Share("density", step.density());
  check.Amount("attention_error", step.attention_error());
  check.Amount("the size of seconds_saved", std::abs(step.seconds_saved()));
  check.Range("layout_version", step.layout_version(), 0, std::numeric_limits<int32_t>::max());
  check.Amount("tokens", step.tokens());
  check.Amount("step_seconds", step.step_seconds());
  if (!step.rank_attention_seconds().empty()) {
    const int ranks = record.attempt().ranks_size();
    check.Range("the number of ranks", step.rank_attention_seconds_size(), ranks, ranks);
  }
  for (const double seconds : step.rank_attention_seconds()) {
    check.Amount("rank_attention_seconds", seconds);
  }
}

void CheckSnapshot(const v1::SparsitySnapshot& snapshot, const JobRecord& record, Checker& check) {
  const planner::LayoutShape shape = LayoutShapeOf(record);
  check.Amount("step", snapshot.step());
  check.Amount("tokens", snapshot.tokens());
  check.Range("the number of blocks", snapshot.blocks_size(), shape.blocks, shape.blocks);
  for (const v1::BlockSparsity& block : snapshot.blocks()) {
    check.Range("the number of heads", block.heads_size(), shape.heads, shape.heads);
    for (const v1::HeadSparsity& head : block.heads()) {
      check.Share("sparsity", head.sparsity());
      check.Share("density", head.density());
      check.Amount("error", head.error());
      check.Share("kept_mass", head.kept_mass());
      check.Range("the number of key unions", head.key_unions_size(), 0, kMaxKeyUnions);
      for (const double share : head.key_unions()) check.Share("a key union", share);
    }
  }
}

}  // namespace

absl::Status CheckTrainerEvent(const v1::TrainerEvent& event, const JobRecord& record) {
  Checker check;
  if (record.attempt().program() && !event.has_sparsity()) {
    check.Range("its size in bytes", event.ByteSizeLong(), 0,
                kMaxReportBytes + kMaxReportBytesPerRank * record.attempt().ranks_size());
  }
  if (event.has_started()) {
    CheckStarted(event.started(), record, check);
  } else if (event.has_step()) {
    CheckStep(event.step(), record, check);
  } else if (event.has_sparsity()) {
    CheckSnapshot(event.sparsity(), record, check);
  } else if (event.has_checkpoint()) {
    check.Amount("step", event.checkpoint().step());
    check.Within(event.checkpoint().path(), AttemptFolder(record));
  } else if (event.has_sample()) {
    check.Within(event.sample().path(), AttemptFolder(record));
  }
  return check.status();
}

}  // namespace dsv::coordinator
