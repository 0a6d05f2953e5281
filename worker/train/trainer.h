// One rank's training state, and the step that advances it.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "common/data/job_data.h"
#include "dsv/v1/checkpoint.pb.h"
#include "dsv/v1/statistics.pb.h"
#include "worker/checkpoint/checkpoint.h"
#include "worker/checkpoint/checkpoint_writer.h"
#include "worker/data/balance.h"
#include "worker/data/prefetcher.h"
#include "worker/data/sample_order.h"
#include "worker/engine/device.h"
#include "worker/engine/rank_memory.h"
#include "worker/engine/rank_model.h"
#include "worker/engine/weights/optimizer.h"
#include "worker/train/gradient_check.h"
#include "worker/train/objective.h"

namespace dsv::trainer {

struct StepResult {
  v1::StepMetrics metrics;
  AttentionReport attention;
};

// Every rank of the job makes the same calls.
class Trainer {
 public:
  // `data` must outlive the trainer. Training resumes from `checkpoint` if there is one.
  Trainer(const RankModelOptions& options, const JobData& data, const Mesh& mesh,
          const std::optional<Checkpoint>& checkpoint);

  // Runs one training step. It synchronises with the GPU only at the end, unless ranks fetch just
  // the selected attention keys from each other.
  StepResult Step();
  // Adds the losses on the held-out clips, if there are any, to the last step's metrics.
  void Validate(v1::StepMetrics& metrics);

  void Save(CheckpointWriter& writer) const;

  const v1::CheckpointState& state() const { return state_; }
  RankModel& model() { return model_; }
  const RankMemory& memory() const { return memory_; }

 private:
  struct StepTimer;
  struct StepPlan {
    int learner = 0;
    int64_t micro_batches = 0;  // The number in this data-parallel group.
    int64_t skipped = 0;        // The number of empty micro-batches, which need no weights.
    int64_t tokens = 0;         // The total over all data-parallel groups.
    Sample checked;             // The clip that a gradient check in this step would take.
  };

  void Restore(const Checkpoint* checkpoint);
  void RestoreLearner(Expert& expert, const Checkpoint& checkpoint);
  StepPlan EnqueueStep(int64_t step);
  // Returns nullopt if there are no validation clips.
  std::optional<double> ValidationLoss(bool dense);
  // Starts a gradient check if one is due. If `sample` is the step's only clip, this takes the
  // step's batch from the prefetcher and leaves it in `only_batch`.
  std::optional<GradientCheck> BeginCheck(Expert& expert, const Sample& sample,
                                          std::optional<Batch>& only_batch);
  // Returns the loss and the prediction.
  std::pair<at::Tensor, at::Tensor> Learn(const Batch& batch, Runner& runner,
                                          const attention::CallOptions& call, StepTimer& timer);
  void Update(int learner, const std::vector<at::Tensor>& gradients, const at::Tensor& loss,
              v1::StepMetrics& metrics);
  void AddAttentionFigures(int learner, StepResult& result);
  void AddRanksFigures(int learner, StepResult& result) const;

  const v1::JobSpec job_;
  Mesh mesh_;
  DataGroups groups_;
  RankMemory memory_;
  RankModel model_;
  FlowMatching objective_;
  // One optimiser for each expert that is being trained.
  std::vector<Optimizer> optimizers_;
  std::vector<double> seconds_saved_;
  v1::CheckpointState state_;
  TensorMap frozen_lora_;  // As in CheckpointCommon.
  SampleOrder order_;
  ClipLoader loader_;
  Prefetcher prefetcher_;
  StepPlan next_step_;
};

// Returns the size of a typical training clip, and the other facts that sampling needs.
v1::DataSummary Summarize(const Manifest& manifest, const ModelShape& shape);

}  // namespace dsv::trainer
