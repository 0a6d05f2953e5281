#pragma once

#include <map>
#include <string>
#include <tuple>

#include "absl/container/btree_map.h"
#include "absl/functional/function_ref.h"
#include "coordinator/jobs/job.h"

namespace dsv::coordinator {

// Holds the jobs that have not ended. To keep a long queue cheap, a commit visits only the jobs
// that are awake. A job is awake if it has a timer running, or was changed since the last commit.
class JobTable {
 public:
  // A job's sort key in the queue: its negated priority, its queue position, and the job itself.
  using Precedence = std::tuple<int, int64_t, Job*>;
  using Queue = absl::btree_map<Precedence, Demand>;

  // Replaces any job of that id.
  Job& Add(JobRecord&& record, JobContext& context);
  void Erase(const std::string& job_id);

  // Returns the job and marks it as awake, or returns null if there is no such job.
  Job* Find(const std::string& job_id);
  // Call this after changing a job that was reached through queue().
  void Wake(Job& job);

  // Calls `advance` on each job that is awake. Then drops those that have ended, and brings the
  // queue up to date with the others.
  void Advance(absl::FunctionRef<void(Job&)> advance);

  // The jobs that want slots, as of the last Advance.
  const Queue& queue() const { return queue_; }
  const std::map<std::string, Job>& jobs() const { return jobs_; }

 private:
  std::map<std::string, Job> jobs_;
  std::map<std::string, Precedence> awake_;  // With the key that each may have in `queue_`.
  Queue queue_;
};

}  // namespace dsv::coordinator
