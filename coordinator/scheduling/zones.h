#pragma once

#include <vector>

#include "coordinator/scheduling/membership.h"
#include "coordinator/scheduling/scheduler.h"

namespace dsv::coordinator {

// Works out which workers each job must avoid in one round of scheduling: workers on which it has
// failed, and workers whose ranks could not reach each other. A zone is a set of workers to avoid.
class Zones {
 public:
  // `nodes` describes `members`, and this sets each node's zone. Both must outlive this object.
  Zones(const std::vector<Member*>& members, std::vector<Node>& nodes);

  // Sets `demand.avoided_zones`.
  void Restrict(const JobRecord& record, Demand& demand);

 private:
  const std::vector<Member*>& members_;
  std::vector<Node>& nodes_;
  // The zones of workers that advertise a loopback address in a multi-machine cluster. Such workers
  // can share a job only with workers on the same machine.
  std::vector<int> loopback_zones_;
  std::vector<int> all_but_largest_loopback_;
  int reachable_slots_ = 0;
  int largest_loopback_slots_ = 0;
};

// Whether the job would fit on the available workers without the ones that it avoids.
bool HasOtherWorkers(const Membership& membership, const JobRecord& record);

}  // namespace dsv::coordinator
