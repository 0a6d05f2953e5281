#include "coordinator/jobs/suspects.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/job/program.h"

namespace dsv::coordinator {
namespace {

constexpr int kFaultsToAvoid = 2;
// If a job's trainers die on more workers than this, we blame the job rather than the workers.
constexpr size_t kMaxExcusedWorkers = 4;

}  // namespace

bool SuspectWorker(const AttemptRecord& attempt, JobRecord& record, const JobContext& context) {
  if (attempt.fault_worker().empty()) return false;
  auto& suspects = *record.mutable_suspects();
  Suspicion& suspicion = suspects[attempt.fault_worker()];
  suspicion.set_reason(Abridge(attempt.fault_message()));
  const bool storage = attempt.fault() == FAULT_STORAGE;
  if (!storage) {
    suspicion.set_faults(suspicion.faults() + 1);
    if (suspicion.faults() != kFaultsToAvoid || suspects.size() > kMaxExcusedWorkers) return false;
  }
  suspicion.set_avoided(true);
  if (storage && !context.has_other_workers(record)) {
    // No worker is left, so try the other suspects again. Their storage may have recovered.
    for (auto& [worker_id, other] : suspects) other.set_avoided(&other == &suspicion);
  }
  if (!context.has_other_workers(record)) {
    suspicion.set_avoided(false);
    return false;
  }
  if (!storage) record.set_faults(std::max(record.faults() - (kFaultsToAvoid - 1), 0));
  return true;
}

void ExcludeAvoidedWorkers(JobRecord& record, JobContext& context) {
  for (auto& [worker_id, suspicion] : *record.mutable_suspects()) {
    const auto& ranks = record.attempt().ranks();
    if (!suspicion.avoided()) continue;
    // A user's script could fail on purpose, so its failures never exclude a worker for other jobs.
    if (!IsProgram(record.job().spec()) &&
        std::ranges::count(ranks, worker_id, &RankRecord::worker_id) == 0) {
      context.exclusions.push_back(
          {worker_id, absl::StrCat("job ", record.job().job_id(),
                                   " failed here but runs elsewhere: ", suspicion.reason())});
    }
    suspicion.Clear();
  }
}

}  // namespace dsv::coordinator
