#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "coordinator/scheduling/admission.h"
#include "coordinator/scheduling/scheduler.h"
#include "coordinator/store/store.h"
#include "dsv/v1/worker_service.pb.h"

namespace dsv::coordinator {

// The coordinator's end of one worker's stream. Neither call blocks, and both do nothing once the
// stream has closed.
class WorkerStream {
 public:
  virtual ~WorkerStream() = default;
  virtual void Send(v1::CoordinatorMessage message) = 0;
  virtual void Close(const absl::Status& status) = 0;
};

// A slot is a worker's place for one rank. It is free only when neither reserved nor occupied.
struct SlotUse {
  // The job that has reserved the slot, if any, and for which rank.
  std::string job_id;
  int rank = 0;
  // A rank whose process may still be running, even if its job has moved on. Only a report from the
  // worker clears this.
  std::optional<v1::RankId> occupant;

  bool free() const { return job_id.empty() && !occupant; }
};

// A worker that the coordinator knows.
struct Member {
  WorkerRecord record;
  std::vector<SlotUse> slots;
  std::shared_ptr<WorkerStream> stream;  // Null while the worker is disconnected.
  absl::Time deadline;  // When the worker counts as lost or, if already lost, is forgotten.
  bool lost = false;
  bool leaving = false;
  bool unsaved = false;
  std::string set_aside_reason;  // Why the worker is temporarily excluded, or empty.
  absl::Time set_aside_until;
  int times_set_aside = 0;

  const std::string& id() const { return record.worker().worker_id(); }
  v1::WorkerState state() const;
  // Another release may not know a job's keys or read its checkpoints, and ranks of two releases
  // cannot train together. So such a worker keeps the ranks that it has, but gets no new ones.
  bool has_our_release() const;
  bool takes_ranks() const { return state() == v1::WORKER_STATE_READY && has_our_release(); }
  v1::Worker Describe() const;
  Node AsNode() const;
};

// Tracks which workers exist and which are alive. Call it from one thread.
class Membership {
 public:
  static constexpr int kMaxWorkers = 16'384;
  static constexpr int kMaxSlots = 1024;
  // A live daemon opens a new stream within this time of losing one, so a longer gap means it died.
  static constexpr absl::Duration kReattachTime = absl::Milliseconds(1500);
  static constexpr absl::Duration kForgetTime = absl::Hours(1);
  static constexpr int kMaxDoublings = 6;  // Limits how long SetAside excludes a worker.

  // Workers from the store have one lease period from `now` to reconnect.
  Membership(Store& store, absl::Duration lease, absl::Time now);

  // Whether `registration` may be accepted; see WorkerService.Attach for the codes.
  absl::Status Check(const v1::Registration& registration) const;
  // Accepts a registration, which sets the slots' occupants. The slots keep their reservations.
  Member& Attach(const v1::Registration& registration, std::shared_ptr<WorkerStream> stream,
                 absl::Time now);
  void Renew(Member& member, absl::Time now) const { member.deadline = now + lease_; }
  void Detach(Member& member, absl::Time now);
  // Renews every lease. Call it after the coordinator itself was stalled and heard no heartbeats.
  void RenewAll(absl::Time now);

  // Gives the worker no ranks for `duration`, which doubles each time that this happens again.
  static void SetAside(Member& member, const std::string& reason, absl::Time now,
                       absl::Duration duration);
  // Readmits the workers whose exclusion has ended. Returns true if there were any.
  bool Reinstate(absl::Time now);

  // Marks the workers whose leases have expired as lost, and returns them. It forgets workers that
  // were lost long ago, unless they are drained.
  std::vector<Member*> Expire(absl::Time now);

  Member* Find(const std::string& worker_id);
  std::map<std::string, Member>& members() { return members_; }
  const std::map<std::string, Member>& members() const { return members_; }
  Hardware hardware() const;
  v1::ListWorkersResponse List(int page_size, const std::string& page_token) const;

  void Save();

 private:
  Store& store_;
  absl::Duration lease_;
  std::map<std::string, Member> members_;
};

}  // namespace dsv::coordinator
