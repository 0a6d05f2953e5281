#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "coordinator/store/records.pb.h"
#include "dsv/v1/worker_service.pb.h"

namespace dsv::coordinator {

// Tracks the ranks of one attempt (one launch of a job) until all have exited. It derives the
// workers' orders from the ranks' desired state, so an order that is lost with a stream is resent.
class Attempt {
 public:
  // After a fault, the other ranks get this long to report the error that may have caused it.
  static constexpr absl::Duration kSettleTime = absl::Milliseconds(500);
  // How long ranks get to checkpoint and stop. Before their first step they have nothing to save.
  static constexpr absl::Duration kStopTime = absl::Minutes(10);
  static constexpr absl::Duration kStopTimeWhileLoading = absl::Seconds(2);
  // A rank that is still alive this long after it was killed is abandoned. Its slot stays taken
  // until it exits.
  static constexpr absl::Duration kKillTime = absl::Minutes(1);

  struct Order {
    enum class Kind { kStart, kStop, kKill };
    Kind kind;
    int rank;

    bool operator==(const Order&) const = default;
  };

  // `record` stores the state that must survive a coordinator restart. Every rank starts detached.
  explicit Attempt(AttemptRecord& record);

  // Records that the rank's worker is connected. `held` says whether the worker has the rank.
  void Attach(int rank, bool held);
  void Detach(int rank);

  void RecordExit(int rank, const v1::RankExit& exit, int64_t job_steps);
  void RecordLoss(int rank, const std::string& reason);
  // Ends the attempt for a cause that no single rank is to blame for.
  void Fail(Fault fault, const std::string& message) { RecordFault(fault, message, std::nullopt); }

  // Records the health that the rank's worker reports. An `overdue` rank has passed its time limit
  // without progress. `stall` is null unless the rank is overdue or its step is slow.
  void SetHealth(int rank, bool overdue, const v1::StalledRank* stall);
  // Sets whether to declare a hang when every rank's step is slow, even before any is overdue.
  void set_slow_steps_are_hangs(bool hangs) { slow_steps_are_hangs_ = hangs; }
  bool ended_for_slow_step() const { return ended_for_slow_step_; }

  // Tells the ranks to checkpoint and stop.
  void Stop(StopRequest stop_request, const std::string& reason);
  // Kills the ranks that are stopping, without waiting for their checkpoint.
  void Kill() { record_.set_killing(true); }

  // Acts on hangs and deadlines, and appends the orders now due. True if the record changed.
  bool Advance(absl::Time now, std::vector<Order>& orders);

  bool ending() const;
  bool over() const;

 private:
  enum class Contact { kDetached, kAbsent, kRunning, kStopping, kKilled };
  struct RankState {
    Contact contact = Contact::kDetached;
    bool overdue = false;
    std::optional<v1::StalledRank> stall;
  };

  void RecordFault(Fault fault, const std::string& message, std::optional<int> suspect_rank);
  std::string Describe(int rank) const;
  bool CheckForHang();
  // Returns the rank that the others are waiting for, if it can be identified.
  std::optional<int> MissingRank() const;
  bool KillIsDue(absl::Time now);

  AttemptRecord& record_;
  std::vector<RankState> ranks_;
  bool slow_steps_are_hangs_ = false;
  bool ended_for_slow_step_ = false;
  absl::Time kill_at_ = absl::InfiniteFuture();
  absl::Time ending_since_ = absl::InfiniteFuture();
  absl::Time killing_since_ = absl::InfiniteFuture();
};

}  // namespace dsv::coordinator
