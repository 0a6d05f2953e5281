#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "coordinator/store/database.h"
#include "coordinator/store/records.pb.h"

namespace dsv::coordinator {

// The reading side of the database. It sees only what has been committed, and never holds up the
// writer. Thread-safe.
class StoreReader {
 public:
  // A Store must have opened `file` first.
  static absl::StatusOr<std::unique_ptr<StoreReader>> Open(const std::filesystem::path& file);

  // NOT_FOUND for an unknown job.
  absl::StatusOr<v1::Job> GetJob(const std::string& job_id);
  absl::StatusOr<v1::JobSparsity> GetSparsity(const std::string& job_id, int64_t step);
  // Version 0 is what the newest attempt started on. NOT_FOUND also for one that is not kept.
  absl::StatusOr<v1::Layout> GetLayout(const std::string& job_id, int64_t version);
  // Ascending.
  absl::StatusOr<std::vector<int64_t>> SnapshotSteps(const std::string& job_id);

  // Newest first. A page of large jobs ends early.
  absl::StatusOr<v1::ListJobsResponse> ListJobs(int page_size, const std::string& page_token);
  // Every job that has not ended, and the `ended` newest of the rest; newest first.
  absl::StatusOr<std::vector<v1::Job>> OpenAndNewestJobs(int64_t ended);
  absl::StatusOr<std::map<v1::JobState, int64_t>> CountJobs();

  // The oldest `limit` entries numbered above `after`; none for an unknown job.
  absl::StatusOr<std::vector<v1::JobEvent>> Events(const std::string& job_id, int64_t after,
                                                   int64_t limit);
  absl::StatusOr<std::vector<v1::LogLine>> LogLines(const std::string& job_id, int64_t after,
                                                    int64_t limit);
  // The newest `limit` of those, oldest first.
  absl::StatusOr<std::vector<v1::LogLine>> LogTail(const std::string& job_id, int64_t after,
                                                   int64_t limit);

 private:
  explicit StoreReader(std::unique_ptr<Database> database) : database_(std::move(database)) {}

  absl::StatusOr<JobRecord> GetRecord(const std::string& job_id);
  absl::Status Run(const std::string& sql, Database::Values values,
                   const Database::RowHandler& handler);
  template <typename Message>
  absl::StatusOr<std::vector<Message>> Read(const std::string& sql, Database::Values values);

  std::mutex mutex_;
  std::unique_ptr<Database> database_;  // Guarded by mutex_.
};

}  // namespace dsv::coordinator
