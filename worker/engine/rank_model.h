// Everything that one rank (training process) needs to train a job's model or to sample from it:
// the layers, the rank's shard of the weights, and self-attention.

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
  v1::JobSpec job;  // ResolveModel must already have filled in the sizes in `job.model`.
  ModelShape shape;
  int64_t max_tokens = 0;  // The number of tokens in the largest clip.
  // If the job is being restarted, these are the attention kernels' timings from its first launch.
  std::optional<v1::Calibration> calibration;
  bool training = true;
  planner::MemoryPlan plan;  // What to recompute and offload for the largest clip.
  // Whether to measure the bandwidth between ranks at start-up. The coordinator (the server that
  // manages jobs) uses the bandwidth to divide attention's work among the ranks.
  bool measures_links = false;
  // A callback that runs before each transformer block, so that the rank can report progress.
  std::function<void()> on_block = [] {};
};

// One transformer, with its weights and sparse-attention state. Most models have one Expert, but
// Wan 2.2 has two, for high and low noise levels. Call `weights.Load` before running an Expert.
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

// Holds a model's experts. An expert that the job trains is called a learner. Two learners are
// reported to the coordinator as one model with twice as many transformer blocks: first the
// high-noise expert's blocks, then the low-noise expert's.
class RankModel {
 public:
  RankModel(RankModelOptions options, const Mesh& mesh);

  const at::TensorOptions& compute() const { return compute_; }
  const ModelShape& shape() const { return learners_[0]->model->shape(); }
  // The loaded experts. A training job loads a frozen expert only if the job generates samples.
  std::deque<Expert>& experts() { return experts_; }
  const std::vector<Expert*>& learners() const { return learners_; }
  Expert& ExpertFor(double sigma);  // Returns the expert for noise level `sigma`.

  // Returns self-attention's sizes. The coordinator uses them to divide attention among ranks.
  v1::AttentionShape AttentionMessage(const RankMemory& memory) const;

  // Switches to a layout (an assignment of attention's work to ranks) that the coordinator sent.
  // Call this between training steps. Returns an error and changes nothing if the layout is invalid
  // or no newer than the current layout.
  absl::Status SetLayout(const v1::Layout& layout);
  // Stores `snapshot`, the sparsity statistics of each attention head of learners()[learner].
  // Returns a single snapshot that joins the latest statistics of all learners.
  v1::SparsitySnapshot JoinSnapshot(size_t learner, v1::SparsitySnapshot snapshot);

 private:
  at::TensorOptions compute_;
  int context_ranks_;
  std::deque<Expert> experts_;
  std::vector<Expert*> learners_;
  std::vector<v1::SparsitySnapshot> snapshots_;
};

model::LoraOptions LoraOf(const v1::JobSpec& job, const ModelShape& shape);

// Whether the job says that the trained model will use dense attention for inference. If so, the
// job also uses dense attention for validation and for generating samples.
inline bool RunsDenseAfterTraining(const v1::JobSpec& job) {
  return job.sparsity().inference() != v1::INFERENCE_SPARSE;
}

// The range of noise levels that one expert trains on, given as quantiles of the job's timestep
// distribution. `most - least` is therefore the fraction of the steps that train the expert.
struct QuantileRange {
  double least = 0;
  double most = 1;
};
QuantileRange TimestepQuantiles(const ExpertSpec& expert, const v1::JobSpec& job);

}  // namespace dsv::trainer
