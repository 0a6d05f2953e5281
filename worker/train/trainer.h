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
  // `data` must outlive it. It goes on from `checkpoint`, or else starts afresh.
  Trainer(const RankModelOptions& options, const JobData& data, const Mesh& mesh,
          const std::optional<Checkpoint>& checkpoint);

  // Unless keys are fetched selectively, it waits for the device only at its end.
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
    int64_t micro_batches = 0;  // This group's.
    int64_t skipped = 0;        // The number of empty micro-batches, which need no weights.
    int64_t tokens = 0;         // All groups'.
    Sample checked;             // The clip that a gradient check in this step would take.
  };

  void Restore(const Checkpoint* checkpoint);
  void RestoreLearner(Expert& expert, const Checkpoint& checkpoint);
  StepPlan EnqueueStep(int64_t step);
  // Absent if no clip is held out.
  std::optional<double> ValidationLoss(bool dense);
  // If a check is due and `sample` is all that the step trains on, this takes the step's batch from
  // the prefetcher, and leaves it in `only_batch`.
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
  // One for each of the model's learners, like the state's experts.
  std::vector<Optimizer> optimizers_;
  std::vector<double> seconds_saved_;
  v1::CheckpointState state_;
  TensorMap frozen_lora_;  // As in CheckpointCommon.
  SampleOrder order_;
  ClipLoader loader_;
  Prefetcher prefetcher_;
  StepPlan next_step_;
};

// A typical training clip, and what else sampling needs to know of the data.
v1::DataSummary Summarize(const Manifest& manifest, const ModelShape& shape);

}  // namespace dsv::trainer
