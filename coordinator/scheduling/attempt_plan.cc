#include "coordinator/scheduling/attempt_plan.h"

#include <algorithm>
#include <map>
#include <string>

#include "common/data/json_fields.h"
#include "coordinator/scheduling/mesh_cache.h"
#include "coordinator/store/job_record.h"

namespace dsv::coordinator {
namespace {

int MostRanksOnOneHost(const AttemptRecord& attempt) {
  std::map<std::string, int> ranks;
  int most = 0;
  for (const RankRecord& rank : attempt.ranks()) most = std::max(most, ++ranks[rank.host_name()]);
  return most;
}

}  // namespace

v1::ParallelSpec PlanAttempt(const JobRecord& record, const AttemptRecord& attempt) {
  planner::JobSize job = {.spec = record.job().spec(),
                          .tokens = record.max_tokens(),
                          .text_tokens = record.text_tokens()};
  job.spec.mutable_parallel()->set_ranks(attempt.ranks_size());
  if (!planner::MeshIsAutomatic(job.spec) || record.model_config().empty()) {
    return job.spec.parallel();
  }
  *job.spec.mutable_model() = ModelOf(record);
  const nlohmann::json config = ParseJson(record.model_config());
  job.model = FindFamily(job.spec.model().family())->FromConfig(JsonField(config));

  const int64_t memory_bytes =
      std::ranges::min_element(attempt.ranks(), {}, &RankRecord::memory_bytes)->memory_bytes();
  const planner::MeshOption best =
      BestMesh(job, MostRanksOnOneHost(attempt), static_cast<double>(memory_bytes));
  if (best.fits) {
    planner::AdoptMesh(best, job.spec);
  } else if (record.job().plan().ranks() == attempt.ranks_size()) {
    // Keep the original plan, whose tensor-parallel group may need to span these hosts to fit.
    return record.job().plan();
  }
  return job.spec.parallel();
}

}  // namespace dsv::coordinator
