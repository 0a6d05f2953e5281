// Everything that one rank (one training process) needs to run a job's model, for training or for
// sampling: the layers, its shard of the weights, and self-attention.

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
  // Whether to measure the bandwidth between ranks at start-up. The coordinator uses the result to
  // divide attention's work between them.
  bool measures_links = false;
  // This is called for each block that runs, so that the rank can report progress.
  std::function<void()> on_block = [] {};
};

// One transformer, with its own weights and sparse-attention state. Most models have a single
// Expert, but Wan 2.2 has two: one for high noise levels and one for low. Call `weights.Load`
// before using it.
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

// Holds a model's experts. Those that the job trains are called learners. If there are two
// learners, the coordinator sees one model with twice the blocks: first the high-noise expert's,
// then the low-noise expert's.
class RankModel {
 public:
  RankModel(RankModelOptions options, const Mesh& mesh);

  const at::TensorOptions& compute() const { return compute_; }
  const ModelShape& shape() const { return learners_[0]->model->shape(); }
  // The loaded experts. A training job loads a frozen expert only if the job generates samples.
  std::deque<Expert>& experts() { return experts_; }
  const std::vector<Expert*>& learners() const { return learners_; }
  Expert& ExpertFor(double sigma);  // Returns the expert that handles this noise level.

  // Returns self-attention's sizes, which the coordinator needs to divide its work among ranks.
  v1::AttentionShape AttentionMessage(const RankMemory& memory) const;

  // Switches to a new layout (an assignment of attention's work to ranks) from the coordinator.
  // Call it between steps. If the layout is invalid or no newer than the current one, this returns
  // an error and changes nothing.
  absl::Status SetLayout(const v1::Layout& layout);
  // A snapshot holds each attention head's sparsity statistics. This stores one learner's new
  // snapshot, and returns the latest snapshots of all learners joined into one.
  v1::SparsitySnapshot JoinSnapshot(size_t learner, v1::SparsitySnapshot snapshot);

 private:
  at::TensorOptions compute_;
  int context_ranks_;
  std::deque<Expert> experts_;
  std::vector<Expert*> learners_;
  std::vector<v1::SparsitySnapshot> snapshots_;  // Each learner's latest snapshot.
};

// Returns the LoRA rank, the scale and the adapted layers that the job asks for.
model::LoraOptions LoraOf(const v1::JobSpec& job, const ModelShape& shape);

// Whether the trained weights are meant to be run with dense attention. If so, validation and
// samples use dense attention too.
inline bool RunsDenseAfterTraining(const v1::JobSpec& job) {
  return job.sparsity().inference() != v1::INFERENCE_SPARSE;
}

// The noise levels that one expert trains on, given as two quantiles of the job's timestep
// distribution. `most - least` is therefore the expert's share of the training steps.
struct QuantileRange {
  double least = 0;
  double most = 1;
};
QuantileRange TimestepQuantiles(const ExpertSpec& expert, const v1::JobSpec& job);

}  // namespace dsv::trainer
