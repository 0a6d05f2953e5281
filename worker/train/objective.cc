#include "worker/train/objective.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>

#include "models/timesteps.h"
#include "worker/io/random.h"

namespace dsv::trainer {
namespace {

// A copy from pageable memory would wait for the stream.
at::Tensor ForEachClip(const std::vector<double>& values, at::Device device) {
  const at::Tensor host = at::tensor(values, at::kDouble);
  return device.is_cpu() ? host : host.pin_memory().to(device, at::kDouble, /*non_blocking=*/true);
}

}  // namespace

at::Tensor Pass::SummedError(const at::Tensor& prediction) const {
  const at::Tensor errors = (prediction.to(target.dtype()) - target).square();
  return (weight.defined() ? errors * weight : errors).sum() /
         (placement.sequence.video.tokens() * target.size(2));
}

int FlowMatching::LearnerFor(double sigma) const {
  const std::vector<Expert*>& learners = model_.learners();
  return learners.size() > 1 && sigma < learners[0]->spec.least_sigma ? 1 : 0;
}

void FlowMatching::MoveInto(int learner, Sample& sample) const {
  sample.expert = learner;
  if (!job_.model().has_experts()) return;
  const Timesteps timesteps(job_.training());
  const auto [least, most] = TimestepQuantiles(model_.learners()[learner]->spec, job_);
  sample.sigma = timesteps.At(std::lerp(least, most, timesteps.QuantileOf(sample.sigma)));
}

void FlowMatching::ShareOneExpert(std::vector<Sample>& samples) const {
  const int learner = samples[0].expert = LearnerFor(samples[0].sigma);
  for (size_t i = model_.learners().size() > 1 ? 1 : 0; i < samples.size(); ++i) {
    MoveInto(learner, samples[i]);
  }
}

void FlowMatching::ChooseEachExpert(std::vector<Sample>& samples) const {
  for (Sample& sample : samples) {
    sample.expert = LearnerFor(sample.sigma);
    if (model_.learners().size() == 1) MoveInto(0, sample);
  }
}

Pass FlowMatching::MakePass(const Batch& batch, Runner& runner) const {
  const at::TensorOptions& compute = model_.compute();
  const auto upload = [&](const at::Tensor& tensor) {
    return tensor.to(compute.device(), tensor.scalar_type(), /*non_blocking=*/true);
  };
  const auto by_clip = [&](const at::Tensor& tokens) {
    return tokens.defined() ? upload(tokens).transpose(0, 1).contiguous() : tokens;
  };
  std::vector<double> sigmas;
  sigmas.reserve(batch.samples.size());
  for (const Sample& sample : batch.samples) sigmas.push_back(sample.sigma);
  const at::Tensor sigma = ForEachClip(sigmas, compute.device());
  const at::Tensor video = by_clip(batch.video);
  const at::Tensor noise = by_clip(batch.noise);

  Pass pass{.inputs = {.patches = at::lerp(video, noise, sigma.to(video.dtype()).view({-1, 1, 1})),
                       .sigma = sigma,
                       .lengths = batch.lengths},
            .placement = runner.Place(batch.grid, batch.lengths, sigmas),
            .target = noise - video,
            .weight = by_clip(batch.loss_weight)};
  for (const auto& [name, tensor] : batch.whole_tensors) pass.inputs.named[name] = upload(tensor);
  for (const auto& [name, tensor] : batch.token_tensors) pass.inputs.named[name] = by_clip(tensor);
  KeepFirstFrames(batch, video, pass);
  pass.inputs.patches = pass.inputs.patches.to(compute.dtype());
  return pass;
}

// Gives a random share of the clips a noise-free first frame. The loss skips that frame, and
// weights the other frames more to compensate.
void FlowMatching::KeepFirstFrames(const Batch& batch, const at::Tensor& video, Pass& pass) const {
  const int64_t frames = batch.grid.frames;
  std::vector<double> keeps;
  keeps.reserve(batch.samples.size());
  for (const Sample& sample : batch.samples) {
    const double draw = UnitInterval(RandomBits(sample.noise_bits, Purpose::kFirstFrame));
    keeps.push_back(frames > 1 && draw < job_.training().image_share() ? 1 : 0);
  }
  if (std::ranges::count(keeps, 1) == 0) return;

  const at::Tensor by_clip = ForEachClip(keeps, video.device());
  pass.inputs.first_frame_sigma = pass.inputs.sigma * (1 - by_clip);
  const at::Tensor kept = by_clip.to(video.dtype()).view({-1, 1, 1});
  const at::Tensor clean = kept * video.new_zeros({1, video.size(1), 1})
                                      .index_fill_(1, pass.placement.positions.first_frame, 1);
  pass.inputs.patches = at::lerp(pass.inputs.patches, video, clean);
  const at::Tensor weight = (1 - clean) * frames / (frames - kept);
  pass.weight = pass.weight.defined() ? pass.weight * weight : weight;
}

}  // namespace dsv::trainer
