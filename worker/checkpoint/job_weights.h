// Where each of an expert's weights comes from: a checkpoint, the pretrained model, a LoRA file or
// the seed. Faults throw JobError.

#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "dsv/v1/job_spec.pb.h"
#include "worker/checkpoint/checkpoint.h"
#include "worker/checkpoint/initial_weights.h"

namespace dsv::trainer {

class JobWeights {
 public:
  // `job` says where the pretrained model is now. With a `checkpoint`, which must outlive this,
  // what has learnt is read from its `slot`.
  JobWeights(const v1::JobSpec& job, const ExpertSpec& expert, const model::Model& model,
             const Checkpoint* checkpoint, const std::string& slot, at::Device device);

  const WeightSource& source() const { return source_; }

  // Call it on all that hold one copy, once they have read it. It returns the fingerprint of the
  // weights under a LoRA, or 0 without one. Unless the job allows it, they must be those that the
  // checkpoint learnt on; `advice` ends the refusal.
  uint64_t CheckBase(const attention::ProcessGroup& ranks, const std::string& advice) const;

 private:
  WeightSource source_;
  std::optional<WeightFingerprint> fingerprint_;
  std::string base_;
  uint64_t expected_ = 0;
};

}  // namespace dsv::trainer
