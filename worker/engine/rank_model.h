// A job's model as one rank runs it, for training or for sampling.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "attention/exchange/process_group.h"
#include "dsv/v1/job_spec.pb.h"
#include "dsv/v1/statistics.pb.h"
#include "models/presets.h"
#include "models/wan/model.h"
#include "worker/engine/initial_weights.h"
#include "worker/engine/job_attention.h"
#include "worker/engine/runner.h"
#include "worker/engine/sharded_weights.h"

namespace dsv::trainer {

struct Ranks {
  attention::ProcessGroup job;
  attention::ProcessGroup context;  // Those that share this rank's clips.
  at::Device device = at::kCPU;
};

struct RankModelOptions {
  v1::JobSpec job;
  ModelShape shape;
  int64_t max_tokens = 0;
  std::optional<v1::Calibration> calibration;
  bool training = true;
  std::function<void()> on_block = [] {};
};

struct RankModel {
  // The weights start as zeros; Fill them.
  RankModel(const RankModelOptions& options, const Ranks& ranks);

  at::TensorOptions compute;
  model::Wan wan;
  ShardedWeights weights;
  JobAttention attention;
  Runner runner;
};

model::LoraOptions LoraOf(const v1::JobSpec& job);

void Fill(const std::vector<Slice>& slices, const WeightSource& source);

}  // namespace dsv::trainer
