// Decides which jobs run where. It is a pure function, which uses no clock, socket or database.
//
// Jobs come in order of precedence, and a job starts only when all its ranks can. While a job
// waits, later jobs may backfill the free slots (a slot runs one rank). They are preempted as soon
// as that would let the waiting job start, so they delay it by at most one checkpoint.

#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "dsv/v1/scheduling_spec.pb.h"

namespace dsv::coordinator {

// A worker that can accept ranks.
struct Node {
  v1::DeviceKind kind = v1::DEVICE_KIND_CPU;
  int64_t slot_memory_bytes = 0;  // 0 if unknown.
  int slots = 0;
  int free_slots = 0;
  int zone = 0;  // Lets a job avoid some nodes; all others share zone 0.
  bool allows_programs = false;
};

// The most slots of one kind that a user's jobs may hold together.
struct Quota {
  std::string_view user;
  int slots = 0;
};

struct Demand {
  enum class Phase {
    kWaiting,
    kDelayed,  // Waiting, but not to start yet. Later jobs may not take what it will need.
    kRunning,
    kReturning,  // Stopping, and will then rejoin the queue.
    kLeaving,    // Stopping for good.
  };

  Phase phase = Phase::kWaiting;
  v1::DeviceKind kind = v1::DEVICE_KIND_CPU;
  int64_t rank_memory_bytes = 0;
  // A job's number of ranks is a multiple of `rank_multiple`, from `min_ranks` to the maximum.
  int min_ranks = 1;
  int max_ranks = 1;
  int groups = 1;        // The number of context-parallel groups.
  int tensor_ranks = 1;  // The size of a tensor-parallel group.
  int rank_multiple = groups * tensor_ranks;
  int ranks = 0;           // The number of ranks that it runs on now.
  std::vector<int> nodes;  // The node of each running rank, if that node was given.
  bool may_grow = false;
  bool one_rank_a_node = false;    // Such a job uses only free slots, and never reserves any.
  std::vector<int> avoided_zones;  // Ascending.
  std::optional<Quota> quota;
  bool is_program = false;
};

// Why a job does not start.
struct Wait {
  enum class Cause {
    kTooFewSlots,  // The cluster has only `slots` suitable slots.
    kBusy,         // Jobs with higher precedence hold the slots.
    kFreeing,      // Other jobs are stopping to free the slots.
    kQuota,        // Its owner may hold only `slots`.
  };

  Cause cause = Cause::kBusy;
  int slots = 0;
  // The number of workers left out only because they run another release. The caller sets this.
  int workers_of_other_releases = 0;

  bool operator==(const Wait&) const = default;
};

// Jobs and nodes are named by their indices.
struct Schedule {
  struct Start {
    int job;
    std::vector<int> nodes;  // The node of each rank.
  };
  struct Preemption {
    int job;
    int for_job;
  };
  struct Waiting {
    int job;
    Wait wait;
  };

  std::vector<Start> starts;
  std::vector<Preemption> preemptions;
  std::vector<int> growths;  // Running jobs that would get more ranks if they started again.
  std::vector<Waiting> waits;
};

Schedule MakeSchedule(const std::vector<Node>& nodes, const std::vector<Demand>& jobs);

}  // namespace dsv::coordinator
