#include "coordinator/scheduling/zones.h"

#include <algorithm>
#include <map>

#include "common/job/program.h"
#include "common/rpc/endpoint.h"
#include "coordinator/store/job_record.h"

namespace dsv::coordinator {
namespace {

bool Avoids(const JobRecord& record, const Member& member) {
  const auto suspect = record.suspects().find(member.id());
  return suspect != record.suspects().end() && suspect->second.avoided();
}

int SlotsFor(const JobRecord& record, const Member& member) {
  if (!member.takes_ranks() || Avoids(record, member)) return 0;
  const Node node = member.AsNode();
  const bool suits =
      node.kind == record.job().spec().scheduling().device() &&
      (node.allows_programs || !IsProgram(record.job().spec())) &&
      (node.slot_memory_bytes == 0 || node.slot_memory_bytes >= record.rank_memory_bytes());
  return suits ? node.slots : 0;
}

}  // namespace

Zones::Zones(const std::vector<Member*>& members, std::vector<Node>& nodes)
    : members_(members), nodes_(nodes) {
  const auto host = [&](size_t node) -> const std::string& {
    return members[node]->record.host_name();
  };
  bool one_machine = true;
  for (size_t node = 0; node < nodes.size(); ++node) one_machine &= host(node) == host(0);
  if (one_machine) return;

  std::map<std::string, int> zone_of_host;
  std::map<int, int> slots_of_zone;
  for (size_t node = 0; node < nodes.size(); ++node) {
    if (rpc::IsLoopback(members[node]->record.worker().address())) {
      // These zones are negative so that they cannot collide with the zones of single workers.
      nodes[node].zone =
          zone_of_host.try_emplace(host(node), -1 - static_cast<int>(node)).first->second;
    }
    slots_of_zone[nodes[node].zone] += nodes[node].slots;
  }
  reachable_slots_ = slots_of_zone[0];
  int largest = 0;
  for (const auto& [zone, slots] : slots_of_zone) {
    if (zone == 0) continue;
    loopback_zones_.push_back(zone);
    if (slots <= largest_loopback_slots_) continue;
    largest = zone;
    largest_loopback_slots_ = slots;
  }
  if (largest == 0) return;
  for (const auto& [zone, slots] : slots_of_zone) {
    if (zone != largest) all_but_largest_loopback_.push_back(zone);
  }
  for (int zone = 1; zone <= std::ssize(nodes); ++zone) all_but_largest_loopback_.push_back(zone);
}

void Zones::Restrict(const JobRecord& record, Demand& demand) {
  if (demand.max_ranks > 1 && !loopback_zones_.empty()) {
    const bool apart =
        reachable_slots_ < demand.min_ranks && largest_loopback_slots_ >= demand.min_ranks;
    demand.avoided_zones = apart ? all_but_largest_loopback_ : loopback_zones_;
    if (apart) return;
  }
  if (record.suspects().empty()) return;
  int other_slots = 0;
  for (const Member* member : members_) other_slots += SlotsFor(record, *member);
  if (other_slots < demand.min_ranks) return;
  for (int node = 0; node < std::ssize(nodes_); ++node) {
    if (!Avoids(record, *members_[node])) continue;
    if (nodes_[node].zone == 0) nodes_[node].zone = node + 1;
    demand.avoided_zones.push_back(nodes_[node].zone);
  }
  std::ranges::sort(demand.avoided_zones);
}

bool HasOtherWorkers(const Membership& membership, const JobRecord& record) {
  int slots = 0;
  for (const auto& [id, member] : membership.members()) slots += SlotsFor(record, member);
  return slots >= MinRanks(record.job().spec());
}

}  // namespace dsv::coordinator
