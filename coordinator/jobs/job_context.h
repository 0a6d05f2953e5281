#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "coordinator/run_folder/folder_task.h"
#include "coordinator/store/store.h"
#include "dsv/v1/worker_service.pb.h"
#include "planner/live/planner.h"

namespace dsv::coordinator {

struct WorkerOrder {
  std::string worker_id;
  v1::CoordinatorMessage message;
};

struct PlanTask {
  std::string job_id;
  int attempt = 0;
  planner::PlanRequest request;
};

// A worker on which a job failed, although the job then made progress on other workers.
struct Exclusion {
  std::string worker_id;
  std::string reason;
};

// Counts of what has happened since the coordinator started.
struct Totals {
  int64_t steps = 0;
  int64_t layouts = 0;
  int64_t faults = 0;
  int64_t failed_jobs = 0;
  int64_t preemptions = 0;
  int64_t lost_workers = 0;
  int64_t refused_reports = 0;
};

// The state that all jobs share. A job causes an effect only by adding to one of these lists, and
// the control loop then carries it out.
struct JobContext {
  Store& store;
  // The link speeds between ranks, as the operator configured them. An unset speed is 0.
  layout::Links links;
  absl::Time now;   // The monotonic clock, which timers use.
  absl::Time wall;  // The wall clock, which users see.
  // Whether the job could run without the workers that it avoids.
  std::function<bool(const JobRecord&)> has_other_workers;
  std::vector<WorkerOrder> orders;
  std::vector<PlanTask> plans;
  std::vector<FolderTask> folder_tasks;
  int64_t last_ticket = 0;
  std::vector<Exclusion> exclusions;
  Totals totals;

  // Timestamps `event` and adds it to the job's history.
  void Emit(JobRecord& record, v1::JobEvent event);
  void Warn(JobRecord& record, const std::string& warning);
};

// Makes `text` printable, and truncates it for storing.
std::string Abridge(const std::string& text);

}  // namespace dsv::coordinator
