#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "coordinator/store/database.h"
#include "coordinator/store/records.pb.h"

namespace dsv::coordinator {

// The writing side of the database, for one thread. Changes gather in one transaction, which its
// own reads see, until Commit. Only Commit reports errors: after the first, nothing more is stored.
//
// History is thinned as it grows. Of each series the newest entries all stay, and so do as many
// older ones again at most, evenly spaced and starting with the first.
class Store {
 public:
  static constexpr int64_t kRecentEvents = 4096;  // Of each kind.
  static constexpr int64_t kRecentSnapshots = 128;
  static constexpr int64_t kRecentLayouts = 64;
  static constexpr int64_t kLogLines = 20'000;  // Older ones are dropped.

  static absl::StatusOr<std::unique_ptr<Store>> Open(const std::filesystem::path& file);

  void SaveJob(const JobRecord& record);
  void DeleteJob(const std::string& job_id);  // With its history.
  void SaveWorker(const WorkerRecord& record);
  void DeleteWorker(const std::string& worker_id);

  // These number their entries from the counters in `record`, which must then be saved.
  void AddEvent(JobRecord& record, v1::JobEvent event);
  void AddLogLine(JobRecord& record, v1::LogLine line);
  void AddSnapshot(JobRecord& record, const v1::SparsitySnapshot& snapshot);
  // Replaces a layout of the same version.
  void SaveLayout(const std::string& job_id, const v1::Layout& layout);

  // Returns once the changes are on disk.
  absl::Status Commit();

  std::vector<JobRecord> OpenJobs();  // Those that have not ended.
  std::vector<JobRecord> JobsWithOutput(const std::string& output);
  std::optional<JobRecord> FindJob(const std::string& job_id);
  std::optional<JobRecord> FindRequest(const std::string& request_id);
  std::vector<WorkerRecord> Workers();
  std::optional<v1::SparsitySnapshot> NewestSnapshot(const std::string& job_id);
  std::optional<v1::Layout> FindLayout(const std::string& job_id, int64_t version);

 private:
  explicit Store(std::unique_ptr<Database> database) : database_(std::move(database)) {}

  void Write(const std::string& sql, Database::Values values);
  template <typename Message>
  std::vector<Message> Read(const std::string& sql, Database::Values values = {});

  std::unique_ptr<Database> database_;
  bool in_transaction_ = false;
  absl::Status status_;
};

}  // namespace dsv::coordinator
