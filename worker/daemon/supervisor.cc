#include "worker/daemon/supervisor.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/rpc/protocol.h"

namespace dsv::daemon {
namespace {

v1::TrainerCommand CheckpointAndStop() {
  v1::TrainerCommand command;
  command.mutable_stop()->set_checkpoint(true);
  return command;
}

// A user's program picks GPU number LOCAL_RANK, so show it only its job's GPUs, in rank order.
LocalSlot SlotFor(const v1::StartRank& start, const std::vector<LocalSlot>& slots) {
  LocalSlot slot = slots[start.slot()];
  std::vector<std::string> uuids;
  for (const int index : start.assignment().local().slots()) {
    if (index < 0 || index >= std::ssize(slots) || !slots[index].gpu) continue;
    const std::string& uuid = slots[index].gpu->uuid;
    if (std::ranges::count(uuids, uuid) == 0) uuids.push_back(uuid);
  }
  if (!uuids.empty()) slot.environment["CUDA_VISIBLE_DEVICES"] = absl::StrJoin(uuids, ",");
  return slot;
}

}  // namespace

Supervisor::Supervisor(RankOptions options, std::vector<LocalSlot> slots, Outbox& outbox)
    : options_(std::move(options)), slots_(std::move(slots)), outbox_(outbox) {}

void Supervisor::Obey(const v1::CoordinatorMessage& message) {
  const std::lock_guard lock(mutex_);
  const int64_t acknowledged = outbox_.backlog().acknowledged;
  held_.remove_if([&](const Held& held) {
    return held.rank->exit_sequence().value_or(acknowledged + 1) <= acknowledged;
  });

  if (message.has_start()) {
    Start(message.start());
  } else if (Rank* const rank = Find(message.stop().id())) {
    if (message.stop().checkpoint()) {
      rank->Send(CheckpointAndStop());
    } else {
      rank->Kill("the coordinator ended its attempt");
    }
  } else if (Rank* const first = Find(message.layout().id())) {
    v1::TrainerCommand command;
    *command.mutable_layout() = message.layout().layout();
    first->Send(std::move(command));
  }
}

void Supervisor::Start(const v1::StartRank& start) {
  const v1::RankId id = rpc::RankIdOf(start.assignment());
  if (Find(id) != nullptr) return;
  const bool taken = std::ranges::any_of(held_, [&](const Held& held) {
    return held.slot == start.slot() && !held.rank->exit_sequence();
  });
  if (leaving_ || taken || start.slot() < 0 || start.slot() >= std::ssize(slots_)) {
    v1::RankReport report;
    *report.mutable_id() = id;
    report.mutable_exit()->set_died(
        leaving_ ? "could not start: its worker is shutting down"
                 : absl::StrCat("could not start: slot ", start.slot(), " is not free"));
    outbox_.Push(std::move(report));
    return;
  }
  held_.push_back({start.slot(), std::make_unique<Rank>(options_, SlotFor(start, slots_),
                                                        start.assignment(), outbox_)});
  ++started_;
}

void Supervisor::Leave() {
  const std::lock_guard lock(mutex_);
  leaving_ = true;
  for (const Held& held : held_) held.rank->Send(CheckpointAndStop());
}

void Supervisor::KillAll(const std::string& reason) {
  const std::lock_guard lock(mutex_);
  leaving_ = true;
  for (const Held& held : held_) held.rank->Kill(reason);
}

bool Supervisor::leaving() const {
  const std::lock_guard lock(mutex_);
  return leaving_;
}

int Supervisor::running() const {
  const std::lock_guard lock(mutex_);
  return static_cast<int>(
      std::ranges::count_if(held_, [](const Held& held) { return !held.rank->exit_sequence(); }));
}

bool Supervisor::may_have_work_to_save() const {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(held_,
                             [](const Held& held) { return held.rank->may_have_work_to_save(); });
}

void Supervisor::Describe(v1::Registration& registration) const {
  for (const LocalSlot& slot : slots_) *registration.add_slots() = slot.offer;
  const std::lock_guard lock(mutex_);
  registration.set_leaving(leaving_);
  for (const Held& held : held_) {
    v1::HeldRank& rank = *registration.add_ranks();
    *rank.mutable_id() = held.rank->id();
    rank.set_slot(held.slot);
    rank.set_exited(held.rank->exit_sequence().has_value());
  }
}

v1::Heartbeat Supervisor::MakeHeartbeat() const {
  v1::Heartbeat heartbeat;
  for (const LocalSlot& slot : slots_) {
    if (!slot.gpu) continue;
    v1::Slot& described = *heartbeat.add_slots() = slot.offer;
    if (const std::optional<GpuUse> use = Measure(*slot.gpu)) {
      described.set_utilization(use->utilization);
      described.set_memory_used_bytes(use->memory_used_bytes);
    }
  }
  const std::lock_guard lock(mutex_);
  heartbeat.set_leaving(leaving_);
  for (const Held& held : held_) held.rank->DescribeHealth(heartbeat);
  return heartbeat;
}

void Supervisor::AddMetrics(rpc::MetricsPage& page) const {
  std::string previous_uuid;  // A shared GPU's slots are adjacent.
  for (const LocalSlot& slot : slots_) {
    if (!slot.gpu || std::exchange(previous_uuid, slot.gpu->uuid) == slot.gpu->uuid) continue;
    const rpc::MetricsPage::Labels labels = {{"gpu", absl::StrCat(slot.gpu->index)},
                                             {"model", slot.gpu->name}};
    page.Gauge("gpu_memory_bytes", "The GPU's memory.", slot.gpu->memory_bytes, labels);
    if (const std::optional<GpuUse> use = Measure(*slot.gpu)) {
      page.Gauge("gpu_memory_used_bytes", "The GPU's memory in use, by any process.",
                 use->memory_used_bytes, labels);
      page.Gauge("gpu_utilization_ratio", "The share of the last moment in which the GPU was busy.",
                 use->utilization, labels);
    }
  }
  page.Gauge("worker_slots", "Slots that this worker offers.", slots_.size());
  page.Gauge("worker_ranks", "Trainer processes that are running.", running());
  const Outbox::Backlog backlog = outbox_.backlog();
  page.Gauge("worker_unacknowledged_reports", "Reports that the coordinator has yet to store.",
             backlog.reports);
  page.Counter("worker_dropped_reports_total", "Reports dropped while the coordinator was away.",
               backlog.dropped);
  const std::lock_guard lock(mutex_);
  page.Counter("worker_ranks_started_total", "Trainer processes started.", started_);
}

Rank* Supervisor::Find(const v1::RankId& id) const {
  for (const Held& held : held_) {
    if (rpc::SameRank(held.rank->id(), id)) return held.rank.get();
  }
  return nullptr;
}

}  // namespace dsv::daemon
