#include "coordinator/scheduling/membership.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "common/rpc/protocol.h"
#include "common/rpc/tokens.h"
#include "common/system/printable.h"
#include "common/system/status_macros.h"
#include "common/system/version.h"

namespace dsv::coordinator {
namespace {

constexpr size_t kMaxNameBytes = 253;  // The limit for a DNS name.

absl::Status CheckShape(const v1::Registration& registration) {
  for (const auto& [key, name] : {std::pair{"worker_id", &registration.worker_id()},
                                  std::pair{"incarnation", &registration.incarnation()},
                                  std::pair{"address", &registration.address()},
                                  std::pair{"host_name", &registration.host_name()}}) {
    if (name->empty() || name->size() > kMaxNameBytes || !rpc::IsWellFormedToken(*name)) {
      return Invalid(key, " must be 1 to ", kMaxNameBytes,
                     " printable ASCII characters, with no spaces");
    }
  }
  const auto& slots = registration.slots();
  const auto odd = [&](const v1::Slot& slot) {
    return (slot.kind() != v1::DEVICE_KIND_CPU && slot.kind() != v1::DEVICE_KIND_GPU) ||
           slot.kind() != slots[0].kind() || slot.memory_bytes() < 0 ||
           slot.device_name().size() > kMaxNameBytes;
  };
  if (slots.empty() || slots.size() > Membership::kMaxSlots || std::ranges::any_of(slots, odd)) {
    return Invalid("a worker offers 1 to ", Membership::kMaxSlots, " slots, all of one kind");
  }
  for (const v1::HeldRank& held : registration.ranks()) {
    if (held.slot() < 0 || held.slot() >= slots.size()) {
      return Invalid("a rank is in slot ", held.slot(), ", which the worker does not offer");
    }
  }
  return absl::OkStatus();
}

}  // namespace

v1::WorkerState Member::state() const {
  if (lost) return record.gone() ? v1::WORKER_STATE_GONE : v1::WORKER_STATE_LOST;
  if (leaving || record.drained()) return v1::WORKER_STATE_DRAINING;
  return set_aside_reason.empty() ? v1::WORKER_STATE_READY : v1::WORKER_STATE_SET_ASIDE;
}

bool Member::has_our_release() const { return record.worker().release() == Version(); }

v1::Worker Member::Describe() const {
  v1::Worker worker = record.worker();
  worker.set_state(state());
  worker.set_state_reason(set_aside_reason);
  if (worker.state() == v1::WORKER_STATE_READY && !has_our_release()) {
    worker.set_state_reason(absl::StrCat(
        "it runs ", worker.release().empty() ? "a release before 0.3.0" : worker.release(),
        ", and gets no new ranks until it is restarted with the coordinator's release, ",
        std::string(Version())));
  }
  for (int index = 0; index < worker.slots_size(); ++index) {
    const SlotUse& use = slots[index];
    worker.mutable_slots(index)->set_job_id(use.occupant && !lost ? use.occupant->job_id()
                                                                  : use.job_id);
  }
  return worker;
}

Node Member::AsNode() const {
  const auto& offers = record.worker().slots();
  return {.kind = offers[0].kind(),
          .slot_memory_bytes =
              std::ranges::min_element(offers, {}, &v1::Slot::memory_bytes)->memory_bytes(),
          .slots = offers.size(),
          .free_slots = stream ? static_cast<int>(std::ranges::count_if(slots, &SlotUse::free)) : 0,
          .allows_programs = record.worker().allows_programs()};
}

Membership::Membership(Store& store, absl::Duration lease, absl::Time now)
    : store_(store), lease_(lease) {
  for (const WorkerRecord& record : store.Workers()) {
    members_[record.worker().worker_id()] = {
        .record = record,
        .slots = std::vector<SlotUse>(record.worker().slots_size()),
        .deadline = now + lease,
        .lost = record.gone()};
  }
}

absl::Status Membership::Check(const v1::Registration& registration) const {
  if (registration.protocol_version() != rpc::kWorkerProtocolVersion) {
    return absl::FailedPreconditionError(
        absl::StrCat("the worker speaks protocol ", registration.protocol_version(),
                     ", and this coordinator speaks ", rpc::kWorkerProtocolVersion));
  }
  DSV_RETURN_IF_ERROR(CheckShape(registration));
  const auto known = members_.find(registration.worker_id());
  if (known == members_.end()) {
    return std::ssize(members_) < kMaxWorkers ? absl::OkStatus()
                                              : absl::ResourceExhaustedError(absl::StrCat(
                                                    "the limit is ", kMaxWorkers, " workers"));
  }
  const WorkerRecord& record = known->second.record;
  const bool same_daemon = record.incarnation() == registration.incarnation();
  if (known->second.stream && !same_daemon) {
    return absl::AlreadyExistsError(absl::StrCat("another daemon is attached as '", known->first,
                                                 "'; give each its own --worker-id"));
  }
  // A reconnecting daemon must keep its slots, since ranks may already be assigned to them.
  if (same_daemon && record.worker().slots_size() != registration.slots_size()) {
    return Invalid("the daemon had ", record.worker().slots_size(), " slots and now has ",
                   registration.slots_size(), "; only a restart may change them");
  }
  return absl::OkStatus();
}

Member& Membership::Attach(const v1::Registration& registration,
                           std::shared_ptr<WorkerStream> stream, absl::Time now) {
  Member& member = members_[registration.worker_id()];
  WorkerRecord& record = member.record;
  if (record.incarnation() != registration.incarnation()) {
    record.set_last_report(0);
    member.set_aside_reason.clear();  // Restarting the daemon usually fixes the fault.
  }
  record.set_gone(false);
  record.set_incarnation(registration.incarnation());
  record.set_host_name(registration.host_name());
  record.mutable_worker()->set_worker_id(registration.worker_id());
  record.mutable_worker()->set_address(registration.address());
  record.mutable_worker()->set_release(Printable(registration.release().substr(0, kMaxNameBytes)));
  *record.mutable_worker()->mutable_slots() = registration.slots();
  record.mutable_worker()->set_allows_programs(registration.allows_programs());

  member.slots.resize(registration.slots_size());
  for (SlotUse& slot : member.slots) slot.occupant.reset();
  for (const v1::HeldRank& held : registration.ranks()) {
    if (!held.exited()) member.slots[held.slot()].occupant = held.id();
  }
  if (member.stream) member.stream->Close(absl::AbortedError("the worker opened another stream"));
  member.stream = std::move(stream);
  member.lost = false;
  member.leaving = registration.leaving();
  member.unsaved = true;
  Renew(member, now);
  return member;
}

void Membership::Detach(Member& member, absl::Time now) {
  member.stream.reset();
  member.deadline = std::min(member.deadline, now + kReattachTime);
}

void Membership::RenewAll(absl::Time now) {
  for (auto& [id, member] : members_) {
    if (!member.lost) Renew(member, now);
  }
}

void Membership::SetAside(Member& member, const std::string& reason, absl::Time now,
                          absl::Duration duration) {
  if (!member.set_aside_reason.empty()) return;
  member.set_aside_reason = reason;
  member.set_aside_until =
      now + duration * std::exp2(std::min(member.times_set_aside++, kMaxDoublings));
}

bool Membership::Reinstate(absl::Time now) {
  bool any = false;
  for (auto& [id, member] : members_) {
    if (member.set_aside_reason.empty() || now < member.set_aside_until) continue;
    member.set_aside_reason.clear();
    any = true;
  }
  return any;
}

std::vector<Member*> Membership::Expire(absl::Time now) {
  std::vector<Member*> expired;
  for (auto entry = members_.begin(); entry != members_.end();) {
    Member& member = entry->second;
    if (now >= member.deadline && !member.lost) {
      if (member.stream) member.stream->Close(absl::AbortedError("the worker's lease lapsed"));
      member.stream.reset();
      member.lost = true;
      // A worker that shut down cleanly does not count as lost.
      member.record.set_gone(member.leaving);
      member.unsaved = true;
      member.deadline = member.leaving ? now : now + kForgetTime;
      expired.push_back(&member);
    } else if (now >= member.deadline && !member.record.drained() &&
               std::ranges::all_of(member.slots, &std::string::empty, &SlotUse::job_id)) {
      store_.DeleteWorker(entry->first);
      entry = members_.erase(entry);
      continue;
    }
    ++entry;
  }
  return expired;
}

Member* Membership::Find(const std::string& worker_id) {
  const auto found = members_.find(worker_id);
  return found == members_.end() ? nullptr : &found->second;
}

Hardware Membership::hardware() const {
  Hardware hardware;
  std::map<std::pair<v1::DeviceKind, std::string>, int> slots;
  for (const auto& [id, member] : members_) {
    if (member.lost) continue;
    const Node node = member.AsNode();
    Devices& devices = hardware[node.kind];
    devices.memory_bytes = std::max(devices.memory_bytes, node.slot_memory_bytes);
    int& on_host = slots[{node.kind, member.record.host_name()}];
    devices.per_node = std::max(devices.per_node, on_host += node.slots);
  }
  return hardware;
}

v1::ListWorkersResponse Membership::List(int page_size, const std::string& page_token) const {
  v1::ListWorkersResponse page;
  auto entry = members_.lower_bound(page_token);
  for (; entry != members_.end() && page.workers_size() < page_size; ++entry) {
    *page.add_workers() = entry->second.Describe();
  }
  if (entry != members_.end()) page.set_next_page_token(entry->first);
  return page;
}

void Membership::Save() {
  for (auto& [id, member] : members_) {
    if (std::exchange(member.unsaved, false)) store_.SaveWorker(member.record);
  }
}

}  // namespace dsv::coordinator
