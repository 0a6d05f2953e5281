#pragma once

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "common/rpc/channel.h"
#include "dsv/v1/job_service.pb.h"

namespace dsv::client {

// A coordinator's job API. Errors are the coordinator's (see job_service.proto), or UNAVAILABLE if
// it cannot be reached. Thread-safe.
class JobClient {
 public:
  struct Options {
    rpc::ChannelOptions channel;
    // How long a call waits for a coordinator that was reachable earlier. Streams have no limit.
    absl::Duration patience = absl::Seconds(30);
    // Called with the error when a stream loses the coordinator, and with OK when it reconnects.
    std::function<void(const absl::Status&)> on_connection_change;
  };

  // Does not connect until the first call.
  static absl::StatusOr<std::unique_ptr<JobClient>> Create(Options options);
  ~JobClient();

  // Retries never queue a job twice. Without a `request_id`, that covers only this call's retries.
  absl::StatusOr<v1::Job> Submit(const v1::JobSpec& spec, const std::string& request_id = "");
  // Returns the job that Submit would queue, without queueing it.
  absl::StatusOr<v1::Job> Validate(const v1::JobSpec& spec);
  absl::StatusOr<v1::Job> Get(const std::string& job_id);
  // Returns the newest `limit` jobs, newest first, or all jobs if `limit` is 0.
  absl::StatusOr<std::vector<v1::Job>> List(int limit = 0);
  absl::StatusOr<v1::Job> Cancel(const std::string& job_id);
  absl::StatusOr<v1::Job> CancelWithoutCheckpoint(const std::string& job_id);
  absl::StatusOr<v1::Job> Pause(const std::string& job_id);
  absl::StatusOr<v1::Job> Resume(const std::string& job_id);
  absl::Status Delete(const std::string& job_id);
  // Returns the last per-head statistics at or before `step`, or the newest if `step` is 0.
  absl::StatusOr<v1::JobSparsity> Sparsity(const std::string& job_id, int64_t step = 0);

  absl::StatusOr<std::vector<v1::Worker>> Workers();
  absl::StatusOr<v1::Worker> Drain(const std::string& worker_id);
  absl::StatusOr<v1::Worker> Undrain(const std::string& worker_id);

  // Watch and Logs deliver each item once and in order, even across broken connections and restarts
  // of the coordinator. They return OK when the job ends. Without `follow`, Logs returns at the end
  // of the lines that exist now.
  absl::Status Watch(const std::string& job_id, int64_t after_sequence,
                     const std::function<void(const v1::JobEvent&)>& on_event);
  absl::Status Logs(const std::string& job_id, bool follow,
                    const std::function<void(const v1::LogLine&)>& on_line);

  // Makes every current and future call return CANCELLED. Jobs are not affected.
  void Close();

 private:
  class Connection;
  explicit JobClient(std::unique_ptr<Connection> connection);

  std::unique_ptr<Connection> connection_;
};

// Whether `state` is final. A failed job counts as ended, although it can be resumed.
bool HasEnded(v1::JobState state);

}  // namespace dsv::client
