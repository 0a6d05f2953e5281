#include "coordinator/jobs/attempt.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace dsv::coordinator {

Attempt::Attempt(AttemptRecord& record) : record_(record), ranks_(record.ranks_size()) {}

void Attempt::Attach(int rank, bool held) {
  ranks_[rank] = {held ? Contact::kRunning : Contact::kAbsent};
}

void Attempt::Detach(int rank) { ranks_[rank] = {}; }

void Attempt::RecordExit(int rank, const v1::RankExit& exit, int64_t job_steps) {
  record_.mutable_ranks(rank)->set_gone(true);
  if (exit.has_failed()) {
    RecordFault(exit.failed().retryable() ? FAULT_RETRYABLE : FAULT_FATAL,
                absl::StrCat(Describe(rank), ": ", exit.failed().message()));
  } else if (!exit.has_finished()) {
    if (!record_.killing()) RecordFault(FAULT_LOST, absl::StrCat(Describe(rank), " ", exit.died()));
  } else if (exit.finished().step() < job_steps) {
    if (!ending()) Stop(STOP_REQUEST_REQUEUE, Describe(rank) + " was asked to stop");
  } else if (rank == 0) {
    record_.set_completed(true);
  }
}

void Attempt::RecordLoss(int rank, const std::string& reason) {
  if (record_.ranks(rank).gone()) return;
  record_.mutable_ranks(rank)->set_gone(true);
  // A worker counts as lost only well after its peers complain, and is then still their cause.
  if (!record_.killing() || record_.fault() != FAULT_UNSPECIFIED) {
    RecordFault(FAULT_LOST, absl::StrCat(Describe(rank), " ", reason));
  }
}

void Attempt::Stop(StopRequest stop_request, const std::string& reason) {
  record_.set_stop_request(stop_request);
  record_.set_stop_reason(reason);
  if (stop_request == STOP_REQUEST_CANCEL) record_.set_killing(true);
}

bool Attempt::Advance(absl::Time now, std::vector<Order>& orders) {
  bool changed = false;
  if (record_.fault() == FAULT_UNSPECIFIED && !record_.killing() && Hung()) {
    RecordFault(FAULT_LOST,
                "the ranks hung: none made progress in time; see scheduling.hang_seconds");
    changed = true;
  }
  if (!record_.killing() && KillIsDue(now)) {
    record_.set_killing(true);
    changed = true;
  }
  if (record_.killing()) killing_since_ = std::min(killing_since_, now);

  for (int rank = 0; rank < record_.ranks_size(); ++rank) {
    if (record_.ranks(rank).gone()) continue;
    Contact& contact = ranks_[rank].contact;
    if ((contact == Contact::kAbsent && ending()) || now - killing_since_ > kKillTime) {
      record_.mutable_ranks(rank)->set_gone(true);
      changed = true;
    } else if (contact == Contact::kAbsent && (rank == 0 || record_.store_port() != 0)) {
      contact = Contact::kRunning;
      orders.push_back({Order::Kind::kStart, rank});
    } else if (record_.killing() &&
               (contact == Contact::kRunning || contact == Contact::kStopping)) {
      contact = Contact::kKilled;
      orders.push_back({Order::Kind::kKill, rank});
    } else if (record_.stop_request() != STOP_REQUEST_UNSPECIFIED && contact == Contact::kRunning) {
      contact = Contact::kStopping;
      orders.push_back({Order::Kind::kStop, rank});
    }
  }
  return changed;
}

bool Attempt::ending() const {
  return record_.stop_request() != STOP_REQUEST_UNSPECIFIED || record_.fault() != FAULT_UNSPECIFIED;
}

bool Attempt::over() const { return std::ranges::all_of(record_.ranks(), &RankRecord::gone); }

void Attempt::RecordFault(Fault fault, const std::string& message) {
  if (fault <= record_.fault()) return;
  record_.set_fault(fault);
  record_.set_fault_message(message);
}

std::string Attempt::Describe(int rank) const {
  return absl::StrCat("rank ", rank, " on ", record_.ranks(rank).worker_id());
}

bool Attempt::Hung() const {
  bool any = false;
  for (int rank = 0; rank < record_.ranks_size(); ++rank) {
    if (record_.ranks(rank).gone()) continue;
    if (!ranks_[rank].overdue) return false;
    any = true;
  }
  return any;
}

bool Attempt::KillIsDue(absl::Time now) {
  if (!ending()) return false;
  ending_since_ = std::min(ending_since_, now);
  if (record_.fault() != FAULT_UNSPECIFIED) kill_at_ = std::min(kill_at_, now + kSettleTime);
  return now >= kill_at_ ||
         now - ending_since_ >= (record_.training() ? kStopTime : kStopTimeWhileLoading);
}

}  // namespace dsv::coordinator
