#include "coordinator/jobs/attempt.h"

#include <algorithm>
#include <tuple>

#include "absl/strings/str_cat.h"

namespace dsv::coordinator {

Attempt::Attempt(AttemptRecord& record) : record_(record), ranks_(record.ranks_size()) {}

void Attempt::Attach(int rank, bool held) {
  ranks_[rank] = {held ? Contact::kRunning : Contact::kAbsent};
}

void Attempt::Detach(int rank) { ranks_[rank] = {}; }

void Attempt::RecordExit(int rank, const v1::RankExit& exit, int64_t job_steps) {
  record_.mutable_ranks(rank)->set_gone(true);
  if (rank == 0 && exit.has_finished()) record_.set_saved(true);
  if (const v1::TrainingFailed& failed = exit.failed(); exit.has_failed()) {
    const std::string message = absl::StrCat(Describe(rank), ": ", failed.message());
    if (failed.storage()) {
      // A retryable storage error comes from the trainers, which all report it, so no rank is
      // blamed. Other storage errors come from a worker daemon and concern only its node.
      RecordFault(FAULT_STORAGE, message, failed.retryable() ? std::nullopt : std::optional(rank));
    } else {
      RecordFault(failed.retryable() ? FAULT_RETRYABLE : FAULT_FATAL, message, rank);
    }
  } else if (!exit.has_finished()) {
    if (!record_.killing()) {
      RecordFault(FAULT_LOST, absl::StrCat(Describe(rank), " ", exit.died()), rank);
    }
  } else if (exit.finished().step() < job_steps || exit.finished().samples_waiting()) {
    if (!ending()) Stop(STOP_REQUEST_REQUEUE, Describe(rank) + " was asked to stop");
  } else if (record_.program() ? over() && !ending() : rank == 0) {
    // In a user's own script, other ranks may outlive rank 0, so all of them must have exited.
    record_.set_completed(true);
  }
}

void Attempt::RecordLoss(int rank, const std::string& reason) {
  if (record_.ranks(rank).gone()) return;
  record_.mutable_ranks(rank)->set_gone(true);
  // A worker is declared lost only well after the other ranks have failed for lack of it. Record
  // the loss anyway, because it is the real cause.
  if (!record_.killing() || record_.fault() != FAULT_UNSPECIFIED) {
    RecordFault(FAULT_LOST, absl::StrCat(Describe(rank), " ", reason), std::nullopt);
  }
}

void Attempt::SetHealth(int rank, bool overdue, const v1::StalledRank* stall) {
  ranks_[rank].overdue = overdue;
  ranks_[rank].stall = stall == nullptr ? std::nullopt : std::optional(*stall);
}

void Attempt::Stop(StopRequest stop_request, const std::string& reason) {
  record_.set_stop_request(stop_request);
  record_.set_stop_reason(reason);
}

bool Attempt::Advance(absl::Time now, std::vector<Order>& orders) {
  bool changed = record_.fault() == FAULT_UNSPECIFIED && !record_.killing() && CheckForHang();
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
    } else if (contact == Contact::kAbsent && !record_.awaiting_folder() &&
               (rank == 0 || record_.store_port() != 0)) {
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

void Attempt::RecordFault(Fault fault, const std::string& message,
                          std::optional<int> suspect_rank) {
  if (fault <= record_.fault()) return;
  record_.set_fault(fault);
  record_.set_fault_message(message);
  record_.set_fault_worker(suspect_rank ? record_.ranks(*suspect_rank).worker_id() : "");
}

std::string Attempt::Describe(int rank) const {
  return absl::StrCat("rank ", rank, " on ", record_.ranks(rank).worker_id());
}

bool Attempt::CheckForHang() {
  int live = 0;
  int overdue = 0;
  for (int rank = 0; rank < record_.ranks_size(); ++rank) {
    if (record_.ranks(rank).gone()) continue;
    if (!ranks_[rank].overdue && !ranks_[rank].stall) return false;
    ++live;
    overdue += ranks_[rank].overdue;
  }
  // A single rank cannot be stuck in a collective, so its slow step does not count as a hang.
  if (live == 0 || (overdue < live && (live == 1 || !slow_steps_are_hangs_))) return false;
  ended_for_slow_step_ = overdue < live;
  const std::optional<int> missing = MissingRank();
  RecordFault(FAULT_LOST,
              absl::StrCat("the ranks hung",
                           missing ? absl::StrCat(" waiting for ", Describe(*missing)) : "",
                           ended_for_slow_step_
                               ? ": a step took several times as long as any before it"
                               : ": none made progress in time; see scheduling.hang_seconds"),
              missing);
  return true;
}

std::optional<int> Attempt::MissingRank() const {
  // The hung rank is the one with the least progress, since the others went on until a collective.
  // In a tie, it is the one that uses no CPU, because ranks spin while they wait in NCCL.
  const auto place = [&](int rank) {
    const v1::StalledRank& stall = *ranks_[rank].stall;
    return std::tuple(stall.progress().step(), stall.progress().marks(), !stall.asleep());
  };
  std::vector<int> stalled;
  for (int rank = 0; rank < record_.ranks_size(); ++rank) {
    if (!record_.ranks(rank).gone() && ranks_[rank].stall) stalled.push_back(rank);
  }
  std::ranges::stable_sort(stalled, {}, place);
  if (stalled.size() < 2 || place(stalled[0]) == place(stalled[1])) return std::nullopt;
  return stalled[0];
}

bool Attempt::KillIsDue(absl::Time now) {
  if (!ending()) return false;
  ending_since_ = std::min(ending_since_, now);
  if (record_.fault() != FAULT_UNSPECIFIED) kill_at_ = std::min(kill_at_, now + kSettleTime);
  const bool has_work_to_save = record_.training() || record_.program();
  return now >= kill_at_ ||
         now - ending_since_ >= (has_work_to_save ? kStopTime : kStopTimeWhileLoading);
}

}  // namespace dsv::coordinator
