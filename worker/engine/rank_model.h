// A job's model as one rank runs it, for training or for sampling.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "dsv/v1/job_spec.pb.h"
#include "dsv/v1/statistics.pb.h"
#include "models/model.h"
#include "models/presets.h"
#include "worker/engine/job_attention.h"
#include "worker/engine/mesh.h"
#include "worker/engine/rank_memory.h"
#include "worker/engine/runner.h"
#include "worker/engine/tensor_ranks.h"
#include "worker/engine/weights/sharded_weights.h"

namespace dsv::trainer {

struct RankModelOptions {
  v1::JobSpec job;  // Every size of its model must be set.
  ModelShape shape;
  int64_t max_tokens = 0;
  std::optional<v1::Calibration> calibration;
  bool training = true;
  // planner::MemoryPlan explains these three.
  int64_t streamed_blocks = 0;
  int64_t accumulated_blocks = 0;
  int64_t kept_row_bytes = 0;
  // Whether the first trained expert's attention times the links as it starts.
  bool measures_links = false;
  // This is called for each block that runs, so that the rank can report progress.
  std::function<void()> on_block = [] {};
};

// One transformer, with its own weights, sparsity state and layout. Most models have one; Wan 2.2
// has one for high noise levels and one for low. Load its weights before use.
struct Expert {
  Expert(ExpertSpec which, const RankModelOptions& options, const at::TensorOptions& compute,
         const Mesh& mesh);

  ExpertSpec spec;
  TensorRanks tensor_ranks;
  std::unique_ptr<model::Model> model;
  ShardedWeights weights;
  JobAttention attention;
  Runner runner;
};

// The experts that are trained are called learners. The coordinator sees them as one model, which
// has the blocks of each learner in turn.
class RankModel {
 public:
  RankModel(RankModelOptions options, const Mesh& mesh);

  const at::TensorOptions& compute() const { return compute_; }
  const ModelShape& shape() const { return learners_[0]->model->shape(); }
  // An expert that is not trained is loaded only if the job draws samples.
  std::deque<Expert>& experts() { return experts_; }
  const std::vector<Expert*>& learners() const { return learners_; }
  Expert& ExpertFor(double sigma);

  // Describes the model's self-attention to the coordinator, which plans layouts from it.
  v1::AttentionShape AttentionMessage(const RankMemory& memory) const;

  // Call this between steps. It refuses a stale or invalid layout, and then keeps the current one.
  absl::Status SetLayout(const v1::Layout& layout);
  // Stores one learner's new snapshot, and returns a snapshot that covers all learners.
  v1::SparsitySnapshot JoinSnapshot(size_t learner, v1::SparsitySnapshot snapshot);

 private:
  at::TensorOptions compute_;
  int context_ranks_;
  std::deque<Expert> experts_;
  std::vector<Expert*> learners_;
  std::vector<v1::SparsitySnapshot> snapshots_;  // Each learner's newest.
};

model::LoraOptions LoraOf(const v1::JobSpec& job, const ModelShape& shape);

// Whether the trained weights are meant to be run with dense attention. If so, validation and
// samples use dense attention too.
inline bool RunsDenseAfterTraining(const v1::JobSpec& job) {
  return job.sparsity().inference() != v1::INFERENCE_SPARSE;
}

// The quantiles of the job's timesteps that go to an expert.
struct LevelRange {
  double least = 0;
  double most = 1;
};
LevelRange LevelsOf(const ExpertSpec& expert, const v1::JobSpec& job);

}  // namespace dsv::trainer
