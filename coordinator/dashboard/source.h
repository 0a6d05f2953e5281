// What the dashboard reads from the coordinator.

#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dsv/v1/job_service.pb.h"

namespace dsv::dashboard {

// Called on the HTTP server's threads, several at once. No call waits for anything to happen.
// NOT_FOUND means that the job, or the part asked for, does not exist.
class Source {
 public:
  virtual ~Source() = default;

  // Every job that has not ended, and the `ended` newest of the rest; newest first.
  virtual absl::StatusOr<std::vector<v1::Job>> Jobs(int ended) = 0;
  virtual absl::StatusOr<std::vector<v1::Worker>> Workers() = 0;
  virtual absl::StatusOr<v1::Job> Job(const std::string& job_id) = 0;

  // The first `limit` events after the sequence number `after`.
  virtual absl::StatusOr<std::vector<v1::JobEvent>> Events(const std::string& job_id, int64_t after,
                                                           int limit) = 0;
  // The last `limit` lines after the sequence number `after`, oldest first.
  virtual absl::StatusOr<std::vector<v1::LogLine>> LogTail(const std::string& job_id, int64_t after,
                                                           int limit) = 0;

  // The steps that have a snapshot, ascending.
  virtual absl::StatusOr<std::vector<int64_t>> SnapshotSteps(const std::string& job_id) = 0;
  // The newest at or before `step`.
  virtual absl::StatusOr<v1::SparsitySnapshot> Snapshot(const std::string& job_id,
                                                        int64_t step) = 0;
  // Version 0 is the layout that the newest attempt started on.
  virtual absl::StatusOr<v1::Layout> Layout(const std::string& job_id, int64_t version) = 0;
};

}  // namespace dsv::dashboard
