#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "coordinator/store/database.h"
#include "coordinator/store/records.pb.h"

namespace dsv::coordinator {

// The writing side of the database, for one thread. Changes accumulate in one transaction until
// Commit, and this class's reads see them. Only Commit reports errors, and an error stops all
// writes.
//
// History is thinned as it grows. Each series keeps its newest entries, and at most the same number
// of older ones, which are evenly spaced and start with the first.
class Store {
 public:
  static constexpr int64_t kRecentEvents = 4096;  // This many of each kind are kept.
  static constexpr int64_t kRecentSnapshots = 128;
  static constexpr int64_t kRecentLayouts = 64;
  static constexpr int64_t kLogLines = 20'000;  // Older ones are dropped.

  // Opens an SQLite file, and creates or migrates it as needed.
  static absl::StatusOr<std::unique_ptr<Store>> Open(const std::filesystem::path& file);
  // Opens a database that is already migrated. Given an Election's term, commits fail once it ends.
  static absl::StatusOr<std::unique_ptr<Store>> Open(std::unique_ptr<Database> database,
                                                     int64_t term);

  const std::string& cluster_id() const { return cluster_id_; }
  int64_t term() const { return term_; }

  void SaveJob(const JobRecord& record);
  void DeleteJob(const std::string& job_id);  // Also deletes the job's history.
  void SaveWorker(const WorkerRecord& record);
  void DeleteWorker(const std::string& worker_id);

  // These methods number their entries from the counters in `record`, which must then be saved.
  void AddEvent(JobRecord& record, v1::JobEvent event);
  void AddLogLine(JobRecord& record, v1::LogLine line);
  void AddSnapshot(JobRecord& record, const v1::SparsitySnapshot& snapshot);
  // Replaces a layout of the same version.
  void SaveLayout(const std::string& job_id, const v1::Layout& layout);

  // Returns once the changes are on disk.
  absl::Status Commit();

  std::vector<JobRecord> OpenJobs();  // Returns the jobs that have not ended.
  // Returns the unfinished jobs whose output is either of the two paths.
  std::vector<JobRecord> OpenJobsWithOutput(const std::string& output,
                                            const std::string& real_output);
  std::vector<JobRecord> JobsEndedBefore(absl::Time time, int64_t limit);
  std::vector<v1::JobEvent> EventsAfter(const std::string& job_id, int64_t sequence);
  std::optional<JobRecord> FindJob(const std::string& job_id);
  std::optional<JobRecord> FindRequest(const std::string& request_id);
  std::vector<WorkerRecord> Workers();
  std::optional<v1::SparsitySnapshot> NewestSnapshot(const std::string& job_id);
  std::optional<v1::Layout> FindLayout(const std::string& job_id, int64_t version);

 private:
  explicit Store(std::unique_ptr<Database> database) : database_(std::move(database)) {}

  void Write(const std::string& sql, const Database::Values& values);
  // Thins a series of `length` entries, which `column` numbers from 1, if that is due.
  void Thin(const char* table, const char* column, const std::string& job_id, int64_t length,
            int64_t recent, const std::string& condition = "");
  template <typename Message>
  std::vector<Message> Read(const std::string& sql, const Database::Values& values = {});

  std::unique_ptr<Database> database_;
  std::string cluster_id_;
  int64_t term_ = 0;
  absl::Time renewed_at_ = absl::InfinitePast();
  bool in_transaction_ = false;
  absl::Status status_;
};

}  // namespace dsv::coordinator
