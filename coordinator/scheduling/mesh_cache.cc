#include "coordinator/scheduling/mesh_cache.h"

#include <algorithm>
#include <deque>
#include <mutex>
#include <tuple>
#include <utility>

namespace dsv::coordinator {
namespace {

constexpr size_t kAnswersKept = 64;

void ClearWhatCostsNothing(v1::JobSpec& spec) {
  spec.clear_name();
  spec.clear_data();
  spec.clear_datasets();
  spec.clear_output();
  spec.clear_seed();
  spec.clear_checkpoint();
  spec.clear_wandb();
  spec.mutable_optimizer()->clear_learning_rate();
  spec.mutable_scheduling()->clear_priority();
}

}  // namespace

planner::MeshOption BestMesh(planner::JobSize job, int ranks_per_node, double memory_bytes) {
  ClearWhatCostsNothing(job.spec);
  auto question = std::make_tuple(job.spec.SerializeAsString(), job.model, job.tokens,
                                  job.text_tokens, ranks_per_node, memory_bytes);
  using Answer = std::pair<decltype(question), planner::MeshOption>;
  static std::mutex mutex;  // Guards `answers`.
  static std::deque<Answer> answers;

  std::unique_lock lock(mutex);
  const auto known = std::ranges::find(answers, question, &Answer::first);
  if (known != answers.end()) return known->second;
  lock.unlock();
  const planner::Cluster cluster = planner::DefaultCluster(job, ranks_per_node, memory_bytes);
  planner::MeshOption best = planner::CompareMeshes(job, cluster).front();
  lock.lock();
  if (answers.size() == kAnswersKept) answers.pop_front();
  answers.emplace_back(std::move(question), best);
  return best;
}

}  // namespace dsv::coordinator
