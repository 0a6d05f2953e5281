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
#include "worker/engine/runner.h"
#include "worker/engine/tensor_ranks.h"
#include "worker/engine/weights/sharded_weights.h"

namespace dsv::trainer {

struct RankModelOptions {
  v1::JobSpec job;  // With its model resolved.
  ModelShape shape;
  int64_t max_tokens = 0;
  std::optional<v1::Calibration> calibration;
  bool training = true;
  int64_t streamed_blocks = 0;
  int64_t accumulated_blocks = 0;
  int64_t kept_row_bytes = 0;
  bool measures_links = false;  // The first learner's attention then has the figures.
  std::function<void()> on_block = [] {};
};

// One transformer, with its own weights, sparsity state and layout. Load its weights before use.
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

// To the coordinator, the experts that learn are one model with the blocks of each in turn.
class RankModel {
 public:
  RankModel(RankModelOptions options, const Mesh& mesh);

  const at::TensorOptions& compute() const { return compute_; }
  const ModelShape& shape() const { return learners_[0]->model->shape(); }
  // One that does not learn is there only if the job samples.
  std::deque<Expert>& experts() { return experts_; }
  const std::vector<Expert*>& learners() const { return learners_; }
  Expert& ExpertFor(double sigma);

  // Between steps. Refuses a stale or invalid layout, and keeps the last one.
  absl::Status SetLayout(const v1::Layout& layout);
  // Takes a learner's new snapshot, and gives that of them all.
  v1::SparsitySnapshot JoinSnapshot(size_t learner, v1::SparsitySnapshot snapshot);

 private:
  at::TensorOptions compute_;
  int context_ranks_;
  std::deque<Expert> experts_;
  std::vector<Expert*> learners_;
  std::vector<v1::SparsitySnapshot> snapshots_;  // Each learner's newest.
};

model::LoraOptions LoraOf(const v1::JobSpec& job, const ModelShape& shape);

// Whether the trained weights will be run with ordinary attention, as validation and samples then
// are.
inline bool RunsDenseAfterTraining(const v1::JobSpec& job) {
  return job.sparsity().inference() != v1::INFERENCE_SPARSE;
}

// The noise levels, before `training.timestep_shift`, that fall to an expert.
struct LevelRange {
  double least = 0;
  double most = 1;
};
LevelRange LevelsOf(const ExpertSpec& expert, const v1::JobSpec& job);

}  // namespace dsv::trainer
