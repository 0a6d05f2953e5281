#include "coordinator/cluster/job_table.h"

#include "coordinator/store/job_record.h"

namespace dsv::coordinator {
namespace {

JobTable::Precedence PrecedenceOf(Job& job) {
  return {-job.spec().scheduling().priority(), job.record().queue_position(), &job};
}

}  // namespace

Job& JobTable::Add(JobRecord&& record, JobContext& context) {
  const std::string job_id = record.job().job_id();
  Erase(job_id);
  Job& job = jobs_.try_emplace(job_id, std::move(record), context).first->second;
  Wake(job);
  return job;
}

void JobTable::Erase(const std::string& job_id) {
  if (Find(job_id) == nullptr) return;
  queue_.erase(awake_.extract(job_id).mapped());
  jobs_.erase(job_id);
}

Job* JobTable::Find(const std::string& job_id) {
  if (const auto awake = awake_.find(job_id); awake != awake_.end()) {
    return std::get<Job*>(awake->second);
  }
  const auto resting = jobs_.find(job_id);
  if (resting == jobs_.end()) return nullptr;
  Wake(resting->second);
  return &resting->second;
}

void JobTable::Wake(Job& job) { awake_.try_emplace(job.id(), PrecedenceOf(job)); }

void JobTable::Advance(absl::FunctionRef<void(Job&)> advance) {
  for (auto entry = awake_.begin(); entry != awake_.end();) {
    auto& [job_id, precedence] = *entry;
    Job& job = *std::get<Job*>(precedence);
    advance(job);
    queue_.erase(std::exchange(precedence, PrecedenceOf(job)));
    if (job.wants_slots()) queue_.emplace(precedence, job.MakeDemand());
    const bool ended = HasEnded(job.state());
    if (ended) jobs_.erase(job_id);
    entry = ended || job.at_rest() ? awake_.erase(entry) : std::next(entry);
  }
}

}  // namespace dsv::coordinator
