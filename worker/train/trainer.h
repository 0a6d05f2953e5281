// One rank's training state, and the step that advances it.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "common/job_data.h"
#include "dsv/v1/checkpoint.pb.h"
#include "dsv/v1/statistics.pb.h"
#include "worker/checkpoint/checkpoint.h"
#include "worker/checkpoint/checkpoint_writer.h"
#include "worker/data/prefetcher.h"
#include "worker/data/sample_order.h"
#include "worker/engine/activation_checkpointing.h"
#include "worker/engine/device.h"
#include "worker/engine/optimizer.h"
#include "worker/engine/rank_model.h"

namespace dsv::trainer {

struct StepResult {
  v1::StepMetrics metrics;
  AttentionReport attention;
};

// Every rank of the job makes the same calls.
class Trainer {
 public:
  // `data` must outlive it. It goes on from `checkpoint`, or else starts afresh.
  Trainer(const RankModelOptions& options, const JobData& data, const Ranks& ranks,
          const std::optional<Checkpoint>& checkpoint);

  // Unless keys are fetched selectively, it waits for the device only at its end.
  StepResult Step();
  // Absent if no clip is held out.
  std::optional<double> ValidationLoss();

  void Save(CheckpointWriter& writer) const;

  const v1::CheckpointState& state() const { return state_; }
  RankModel& model() { return model_; }

 private:
  // This rank's share of a micro-batch, on its device.
  struct LocalBatch {
    ModelInputs inputs;
    at::Tensor target;
    at::Tensor loss_weight;
  };

  struct StepPlan {
    int64_t micro_batches = 0;  // This group's.
    int64_t tokens = 0;         // All groups'.
  };

  void Restore(const std::optional<Checkpoint>& checkpoint);
  StepPlan EnqueueStep(int64_t step);
  LocalBatch Upload(const Batch& batch) const;
  at::Tensor Learn(const Batch& batch, StepTimer& timer);
  void Update(const at::Tensor& loss, v1::StepMetrics& metrics);
  void AddAttentionFigures(StepResult& result) const;

  const v1::JobSpec job_;
  Ranks ranks_;
  DataGroup data_group_;
  RankModel model_;
  Optimizer optimizer_;
  v1::CheckpointState state_;
  SampleOrder order_;
  ClipLoader loader_;
  Prefetcher prefetcher_;
  StepPlan next_step_;
  DeviceRoom room_;
};

// A typical training clip, and what else sampling needs to know of the data.
v1::DataSummary Summarize(const Manifest& manifest, const ModelShape& shape);

}  // namespace dsv::trainer
