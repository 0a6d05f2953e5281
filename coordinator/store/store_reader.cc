#include "coordinator/store/store_reader.h"

#include <limits>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "common/run/sparsity_profile.h"
#include "common/system/status_macros.h"
#include "coordinator/store/job_record.h"
#include "models/presets.h"

namespace dsv::coordinator {
namespace {

// This is below gRPC's default message limit, with room for one more job.
constexpr size_t kPageBytes = 2 << 20;
constexpr size_t kLargestWholeLayoutBytes = 1 << 20;
// How far back to look for the last sparse snapshot. Each expert reports once when it turns dense
// at the end of a run, but the other expert may report a few times in between.
constexpr int64_t kSnapshotsOfADenseFinish = 16;

}  // namespace

absl::StatusOr<std::unique_ptr<StoreReader>> StoreReader::Open(const std::filesystem::path& file) {
  return std::make_unique<StoreReader>([file]() -> absl::StatusOr<std::unique_ptr<Database>> {
    DSV_ASSIGN_OR_RETURN(std::unique_ptr<Database> database, OpenSqlite(file));
    DSV_RETURN_IF_ERROR(database->RunScript("PRAGMA query_only = ON"));
    return database;
  });
}

absl::StatusOr<Database::Rows> StoreReader::Query(const std::string& sql,
                                                  const Database::Values& values) {
  const std::lock_guard lock(mutex_);
  if (!database_) {
    DSV_ASSIGN_OR_RETURN(database_, connect_());
  }
  absl::StatusOr<Database::Rows> rows = database_->Query(sql, values);
  if (absl::IsUnavailable(rows.status())) database_.reset();
  return rows;
}

absl::StatusOr<JobRecord> StoreReader::GetRecord(const std::string& job_id) {
  DSV_ASSIGN_OR_RETURN(std::vector<JobRecord> records,
                       Read<JobRecord>("SELECT record FROM jobs WHERE job_id = ?", {job_id}));
  if (records.empty()) return NoSuchJob(job_id);
  return std::move(records.front());
}

absl::StatusOr<v1::Job> StoreReader::GetJob(const std::string& job_id) {
  DSV_ASSIGN_OR_RETURN(JobRecord record, GetRecord(job_id));
  return std::move(*record.mutable_job());
}

absl::StatusOr<v1::JobSparsity> StoreReader::GetSparsity(const std::string& job_id, int64_t step) {
  DSV_ASSIGN_OR_RETURN(const JobRecord record, GetRecord(job_id));
  const int64_t rows = HasEnded(record.job().state()) ? kSnapshotsOfADenseFinish : 1;
  DSV_ASSIGN_OR_RETURN(
      std::vector<v1::SparsitySnapshot> snapshots,
      ParseRows<v1::SparsitySnapshot>(
          step == 0
              ? Query("SELECT body FROM snapshots WHERE job_id = ? ORDER BY ordinal DESC LIMIT ?",
                      {job_id, rows})
              : Query("SELECT body FROM snapshots WHERE job_id = ? AND step <= ? "
                      "ORDER BY step DESC, ordinal DESC LIMIT 1",
                      {job_id, step})));
  v1::JobSparsity sparsity;
  // The snapshots come newest first. For a job that has ended, skip those of its final dense steps.
  for (v1::SparsitySnapshot& snapshot : snapshots) {
    if (!sparsity.has_snapshot() ||
        !ReplacesProfile(snapshot, sparsity.snapshot(), TrainedExperts(ModelOf(record)))) {
      *sparsity.mutable_snapshot() = std::move(snapshot);
    }
  }
  if (record.layout_version() > 0) {
    DSV_ASSIGN_OR_RETURN(*sparsity.mutable_layout(), GetLayout(job_id, record.layout_version()));
  } else if (record.job().attempt() > 0) {
    *sparsity.mutable_layout() = StartingLayout(record);
    // With `all_gather` the layout grows as blocks x heads x ranks, and could exceed gRPC's limit.
    auto& blocks = *sparsity.mutable_layout()->mutable_blocks();
    if (sparsity.layout().ByteSizeLong() > kLargestWholeLayoutBytes) {
      blocks.DeleteSubrange(1, blocks.size() - 1);
      sparsity.set_blocks_alike(true);
    }
  }
  return sparsity;
}

absl::StatusOr<v1::Layout> StoreReader::GetLayout(const std::string& job_id, int64_t version) {
  DSV_ASSIGN_OR_RETURN(const JobRecord record, GetRecord(job_id));
  if (version == 0 && record.job().attempt() > 0) return StartingLayout(record);
  DSV_ASSIGN_OR_RETURN(std::vector<v1::Layout> layouts,
                       Read<v1::Layout>("SELECT body FROM layouts WHERE job_id = ? AND version = ?",
                                        {job_id, version}));
  if (layouts.empty()) return absl::NotFoundError(absl::StrCat("layout ", version, " is not kept"));
  return std::move(layouts.front());
}

absl::StatusOr<std::vector<int64_t>> StoreReader::SnapshotSteps(const std::string& job_id) {
  DSV_ASSIGN_OR_RETURN(
      const Database::Rows rows,
      Query("SELECT DISTINCT step FROM snapshots WHERE job_id = ? ORDER BY step", {job_id}));
  std::vector<int64_t> steps;
  steps.reserve(rows.size());
  for (const auto& row : rows) steps.push_back(row[0].integer);
  return steps;
}

absl::StatusOr<v1::ListJobsResponse> StoreReader::ListJobs(int page_size,
                                                           const std::string& page_token) {
  int64_t first = std::numeric_limits<int64_t>::max();
  if (!page_token.empty() && (!absl::SimpleAtoi(page_token, &first) || first < 1)) {
    return Invalid("page_token is not one that ListJobs returned");
  }
  const absl::StatusOr<Database::Rows> rows =
      Query("SELECT record, number FROM jobs WHERE number <= ? ORDER BY number DESC LIMIT ?",
            {first, int64_t{page_size} + 1});
  DSV_ASSIGN_OR_RETURN(std::vector<JobRecord> records, ParseRows<JobRecord>(rows));
  v1::ListJobsResponse page;
  for (size_t bytes = 0; JobRecord & record : records) {
    if (page.jobs_size() == page_size || bytes > kPageBytes) {
      page.set_next_page_token(absl::StrCat((*rows)[page.jobs_size()][1].integer));
      break;
    }
    bytes += record.job().ByteSizeLong();
    *page.add_jobs() = std::move(*record.mutable_job());
  }
  return page;
}

absl::StatusOr<std::vector<JobRecord>> StoreReader::EndedJobs(int64_t limit) {
  return Read<JobRecord>(
      "SELECT record FROM jobs WHERE ended > 0 ORDER BY ended DESC, number DESC LIMIT ?", {limit});
}

absl::StatusOr<std::map<v1::JobState, int64_t>> StoreReader::CountJobs() {
  DSV_ASSIGN_OR_RETURN(const Database::Rows rows,
                       Query("SELECT state, count(*) FROM jobs GROUP BY state", {}));
  std::map<v1::JobState, int64_t> counts;
  for (const auto& row : rows) counts[static_cast<v1::JobState>(row[0].integer)] = row[1].integer;
  return counts;
}

absl::StatusOr<std::vector<v1::JobEvent>> StoreReader::Events(const std::string& job_id,
                                                              int64_t after, int64_t limit) {
  return Read<v1::JobEvent>(
      "SELECT body FROM events WHERE job_id = ? AND sequence > ? ORDER BY sequence LIMIT ?",
      {job_id, after, limit});
}

absl::StatusOr<std::vector<v1::LogLine>> StoreReader::LogLines(const std::string& job_id,
                                                               int64_t after, int64_t limit) {
  return Read<v1::LogLine>(
      "SELECT body FROM log_lines WHERE job_id = ? AND sequence > ? ORDER BY sequence LIMIT ?",
      {job_id, after, limit});
}

absl::StatusOr<std::vector<v1::LogLine>> StoreReader::LogTail(const std::string& job_id,
                                                              int64_t after, int64_t limit) {
  return Read<v1::LogLine>(
      "SELECT body FROM (SELECT sequence, body FROM log_lines WHERE job_id = ? AND sequence > ? "
      "ORDER BY sequence DESC LIMIT ?) AS tail ORDER BY sequence",
      {job_id, after, limit});
}

}  // namespace dsv::coordinator
