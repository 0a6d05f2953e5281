#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "coordinator/store/store.h"
#include "dsv/v1/worker_service.pb.h"
#include "planner/planner.h"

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

// What the operator says of the links between ranks, in gigabits a second for each rank. 0 leaves
// the planner's assumption.
struct LinkSpeeds {
  double intra_node_gbps = 0;
  double inter_node_gbps = 0;
};

// Since the coordinator started.
struct Totals {
  int64_t steps = 0;
  int64_t layouts = 0;
  int64_t faults = 0;
  int64_t preemptions = 0;
  int64_t lost_workers = 0;
  int64_t refused_reports = 0;
};

// All that jobs know of the world around them. They act on it only by adding to these lists, which
// are carried out once the store has committed.
struct JobContext {
  Store& store;
  LinkSpeeds links;
  absl::Time now;
  std::vector<WorkerOrder> orders;
  std::vector<PlanTask> plans;
  std::vector<std::string> expired_checkpoints;
  Totals totals;

  // Stamps `event` and adds it to the job's history.
  void Emit(JobRecord& record, v1::JobEvent event);
  void Warn(JobRecord& record, const std::string& warning);
};

// `text` made printable, and cut to a length that is fit to store.
std::string Abridge(const std::string& text);

}  // namespace dsv::coordinator
