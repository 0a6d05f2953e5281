#pragma once

#include <vector>

#include "coordinator/scheduling/membership.h"
#include "coordinator/scheduling/scheduler.h"

namespace dsv::coordinator {

// Works out, for one round of scheduling, which workers each job must stay off: those that it
// suspects, and those whose ranks could not reach each other.
class Zones {
 public:
  // `nodes` describes `members`, and is given its zones. Both must outlive this.
  Zones(const std::vector<Member*>& members, std::vector<Node>& nodes);

  // Sets `demand.avoided_zones`.
  void Restrict(const JobRecord& record, Demand& demand);

 private:
  const std::vector<Member*>& members_;
  std::vector<Node>& nodes_;
  // In a cluster of several machines, the workers that advertise a loopback address. One machine's
  // can run a job together, but not with anyone else.
  std::vector<int> loopback_zones_;
  std::vector<int> all_but_largest_loopback_;
  int reachable_slots_ = 0;
  int largest_loopback_slots_ = 0;
};

// Whether the workers that take ranks could hold the job without those that it avoids.
bool HasOtherWorkers(const Membership& membership, const JobRecord& record);

}  // namespace dsv::coordinator
