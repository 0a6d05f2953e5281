#pragma once

#include <filesystem>
#include <functional>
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
  using Connect = std::function<absl::StatusOr<std::unique_ptr<Database>>()>;

  // It connects on first use, and again after losing its connection.
  explicit StoreReader(Connect connect) : connect_(std::move(connect)) {}
  // A Store must have opened `file` first.
  static absl::StatusOr<std::unique_ptr<StoreReader>> Open(const std::filesystem::path& file);

  // NOT_FOUND for an unknown job.
  absl::StatusOr<v1::Job> GetJob(const std::string& job_id);
  absl::StatusOr<v1::JobSparsity> GetSparsity(const std::string& job_id, int64_t step);
  // Version 0 is the newest attempt's starting layout. NOT_FOUND if the job or version is unknown.
  absl::StatusOr<v1::Layout> GetLayout(const std::string& job_id, int64_t version);
  // Returns the steps that have a snapshot, in ascending order.
  absl::StatusOr<std::vector<int64_t>> SnapshotSteps(const std::string& job_id);

  // The newest jobs come first. A page of large jobs ends early.
  absl::StatusOr<v1::ListJobsResponse> ListJobs(int page_size, const std::string& page_token);
  // The jobs that ended last come first.
  absl::StatusOr<std::vector<JobRecord>> EndedJobs(int64_t limit);
  absl::StatusOr<std::map<v1::JobState, int64_t>> CountJobs();

  // Returns the oldest `limit` entries numbered above `after`, or none for an unknown job.
  absl::StatusOr<std::vector<v1::JobEvent>> Events(const std::string& job_id, int64_t after,
                                                   int64_t limit);
  absl::StatusOr<std::vector<v1::LogLine>> LogLines(const std::string& job_id, int64_t after,
                                                    int64_t limit);
  // Returns the newest `limit` entries numbered above `after`, oldest first.
  absl::StatusOr<std::vector<v1::LogLine>> LogTail(const std::string& job_id, int64_t after,
                                                   int64_t limit);

 private:
  absl::StatusOr<JobRecord> GetRecord(const std::string& job_id);
  absl::StatusOr<Database::Rows> Query(const std::string& sql, const Database::Values& values);
  template <typename Message>
  absl::StatusOr<std::vector<Message>> Read(const std::string& sql,
                                            const Database::Values& values) {
    return ParseRows<Message>(Query(sql, values));
  }

  const Connect connect_;
  std::mutex mutex_;
  std::unique_ptr<Database> database_;  // Guarded by mutex_.
};

}  // namespace dsv::coordinator
