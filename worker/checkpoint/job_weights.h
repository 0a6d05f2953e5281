// Decides where each of a transformer's weights comes from: a checkpoint, the pretrained model, a
// LoRA file or random initialisation. Errors throw JobError.

#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "dsv/v1/job_spec.pb.h"
#include "worker/checkpoint/checkpoint.h"
#include "worker/checkpoint/initial_weights.h"
#include "worker/checkpoint/weight_changes.h"

namespace dsv::trainer {

// In a LoRA job, the frozen weights are the pretrained ones, plus `lora.helper`, plus the part of
// `lora.start_from` that the job has no adapters for.
class JobWeights {
 public:
  // `job` gives the pretrained model's current path. If there is a `checkpoint`, the trained
  // weights are read from its `slot`, and it must outlive this object. `lora_strength` scales the
  // job's LoRA, but not `lora.helper`.
  JobWeights(const v1::JobSpec& job, const ExpertSpec& expert, const model::Model& model,
             const Checkpoint* checkpoint, const std::string& slot, at::Device device,
             double lora_strength = 1);

  const WeightSource& source() const { return source_; }
  // The frozen part of `lora.start_from`. Checkpoints and exported LoRAs must include it.
  const WeightChanges& frozen_lora() const { return frozen_lora_; }

  // Returns the fingerprint of the base weights and `lora.helper`, or 0 if there is no LoRA.
  // Throws, with `advice` in the message, if the checkpoint was trained on other weights and the
  // job does not allow that. Every rank of the FSDP group calls this after reading its shard.
  uint64_t CheckBase(const attention::ProcessGroup& ranks, const std::string& advice) const;

 private:
  WeightSource source_;
  WeightChanges frozen_lora_;
  std::optional<WeightFingerprint> fingerprint_;
  uint64_t helper_fingerprint_ = 0;
  std::string base_;
  uint64_t expected_ = 0;
};

// Checks the job's LoRA files against its model without loading them, and returns warnings for the
// user. A job that is `resumed` does not need `lora.start_from`.
std::vector<std::string> CheckLoraFiles(const v1::JobSpec& job, const ModelShape& shape,
                                        bool resumed);

}  // namespace dsv::trainer
