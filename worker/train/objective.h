// The training objective: flow matching, for one transformer or for two experts.

#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "dsv/v1/job_spec.pb.h"
#include "worker/data/clip_loader.h"
#include "worker/engine/rank_model.h"

namespace dsv::trainer {

// This rank's share of a micro-batch, on its device.
struct Pass {
  // Returns this rank's part of the sum of the clips' mean squared errors.
  at::Tensor SummedError(const at::Tensor& prediction) const;

  model::Inputs inputs;
  Placement placement;
  at::Tensor target;
  at::Tensor weight;  // The weight of each error. It is undefined if all count alike.
};

class FlowMatching {
 public:
  // `job` and `model` must outlive this object.
  FlowMatching(const v1::JobSpec& job, const RankModel& model) : job_(job), model_(model) {}

  // All ranks gather the same weights, so a step can train only one expert. The first sample's
  // noise level picks the expert, and the other samples' levels are moved into its range.
  void ShareOneExpert(std::vector<Sample>& samples) const;
  // In validation, each sample goes to the expert of its own noise level.
  void ChooseEachExpert(std::vector<Sample>& samples) const;

  // The model's input is (1 - sigma) * clip + sigma * noise, and its target is noise - clip.
  Pass MakePass(const Batch& batch, Runner& runner) const;

 private:
  int LearnerFor(double sigma) const;
  void MoveInto(int learner, Sample& sample) const;
  void KeepFirstFrames(const Batch& batch, const at::Tensor& video, Pass& pass) const;

  const v1::JobSpec& job_;
  const RankModel& model_;
};

}  // namespace dsv::trainer
