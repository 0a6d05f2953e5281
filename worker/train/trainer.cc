#include "worker/train/trainer.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <utility>

#include "attention/sparsity/device.h"

namespace dsv::trainer {
namespace {

using Part = StepTimer::Part;

// This rank's share of the sum, over a micro-batch's clips, of their mean squared errors.
at::Tensor SummedError(const at::Tensor& flow, const at::Tensor& target, const at::Tensor& weight,
                       int64_t tokens) {
  const at::Tensor errors = (flow.to(target.dtype()) - target).square();
  return (weight.defined() ? errors * weight : errors).sum() / (tokens * target.size(2));
}

}  // namespace

Trainer::Trainer(const RankModelOptions& options, const JobData& data, const Ranks& ranks,
                 const std::optional<Checkpoint>& checkpoint)
    : job_(options.job),
      ranks_(ranks),
      data_group_{.index = ranks.job.rank() / ranks.context.size(),
                  .count = ranks.job.size() / ranks.context.size()},
      model_(options, ranks),
      optimizer_(job_, model_.weights.Masters()),
      order_(data, job_.training(), job_.seed()),
      loader_(data, options.shape, model_.compute,
              [this](int64_t tokens) { return model_.attention.LocalTokens(tokens); }),
      prefetcher_(loader_) {
  Restore(checkpoint);
  *state_.mutable_job() = job_;
  *state_.mutable_calibration() = model_.attention.calibration();
  *state_.mutable_data() = Summarize(data.summary, options.shape);

  room_ = {.free_bytes = FreeBytes(ranks.device),
           .total_bytes = sparsity::DeviceMemoryBytes(ranks.device).value_or(0)};
  for (const at::Tensor& gradient_sized : model_.weights.Masters()) {
    room_.free_bytes -= static_cast<int64_t>(gradient_sized.nbytes());
  }
  next_step_ = EnqueueStep(state_.step() + 1);
}

void Trainer::Restore(const std::optional<Checkpoint>& checkpoint) {
  const model::Parameters& parameters = model_.wan.parameters();
  Fill(model_.weights.WeightSlices(),
       checkpoint ? checkpoint->Weights(Optimizer::kWeight, job_, parameters)
                  : InitialWeights(job_, parameters));
  for (const auto& [slot, buffers] : optimizer_.State()) {
    if (slot == Optimizer::kAverage && !(checkpoint && checkpoint->HasSlot(slot))) {
      at::_foreach_copy_(buffers, model_.weights.Masters());
    } else if (checkpoint && slot != Optimizer::kWeight) {
      Fill(model_.weights.Slices(buffers), checkpoint->Slot(slot));
    }
  }
  if (!checkpoint) return;
  state_ = checkpoint->state();
  if (job_.attention() == v1::ATTENTION_DSV)
    model_.attention.LoadState(checkpoint->ReadAttention());
}

void Trainer::Save(CheckpointWriter& writer) const {
  SlotSlices slots;
  for (const auto& [slot, buffers] : optimizer_.State())
    slots[slot] = model_.weights.Slices(buffers);
  writer.Start({state_, model_.wan.shape(), model_.attention.State()}, slots);
}

StepResult Trainer::Step() {
  const auto start = std::chrono::steady_clock::now();
  StepTimer timer(ranks_.device);
  const int64_t step = state_.step() + 1;
  const StepPlan plan = std::exchange(next_step_, EnqueueStep(step + 1));
  StepResult result;
  v1::StepMetrics& metrics = result.metrics;
  metrics.set_step(step);
  metrics.set_tokens(plan.tokens);
  metrics.set_layout_version(model_.attention.layout_version());
  metrics.set_learning_rate(LearningRate(job_, step));

  model_.attention.BeginStep(step);
  at::Tensor loss = at::zeros({}, model_.compute.dtype(at::kDouble));
  for (int64_t i = 0; i < plan.micro_batches; ++i) {
    if (const Batch batch = prefetcher_.Take(); batch.empty()) {
      model_.runner.Idle(/*training=*/true);
    } else {
      loss += Learn(batch, timer);
    }
  }
  result.attention = model_.attention.EndStep();
  Update(loss, metrics);
  timer.Charge(Part::kUpdate);
  state_.set_step(step);

  AddAttentionFigures(result);
  *metrics.mutable_times() = timer.Read();
  metrics.set_peak_memory_bytes(PeakBytes(ranks_.device));
  metrics.set_step_seconds(
      std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  return result;
}

at::Tensor Trainer::Learn(const Batch& batch, StepTimer& timer) {
  const auto [inputs, target, weight] = Upload(batch);
  timer.Charge(Part::kData);

  const int64_t tokens = batch.grid.tokens();
  const PassSize size{target.size(0), target.size(1), tokens, inputs.patches.element_size()};
  const at::Tensor flow = model_.runner.Forward(
      inputs, ChooseCheckpointing(job_.training(), model_.wan.shape(), size, room_));
  const at::Tensor loss = SummedError(flow, target, weight, tokens) / job_.training().batch_size();
  timer.Charge(Part::kForward);

  model_.runner.Backward(loss);
  timer.Charge(Part::kBackward);
  return loss.detach();
}

void Trainer::Update(const at::Tensor& loss, v1::StepMetrics& metrics) {
  const std::vector<at::Tensor> gradients = model_.weights.TakeGradients();
  const at::Tensor sums = at::stack({loss, SquaredNorm(gradients)});
  ranks_.job.AllReduce(sums).Wait();
  optimizer_.Update(gradients, /*norm=*/sums[1].sqrt(), /*skip=*/~sums.isfinite().all(),
                    metrics.learning_rate(), state_.updates() + 1);

  const at::Tensor figures = sums.cpu();
  metrics.set_loss(figures[0].item<double>());
  metrics.set_gradient_norm(std::sqrt(figures[1].item<double>()));
  metrics.set_skipped(!std::isfinite(metrics.loss()) || !std::isfinite(metrics.gradient_norm()));
  if (metrics.skipped()) {
    state_.set_skipped_in_a_row(state_.skipped_in_a_row() + 1);
    return;
  }
  state_.set_skipped_in_a_row(0);
  state_.set_updates(state_.updates() + 1);
  optimizer_.UpdateAverage(state_.updates());
}

std::optional<double> Trainer::ValidationLoss() {
  const std::vector<Sample> samples = order_.ValidationSamples(job_.validation().max_clips());
  if (samples.empty()) return std::nullopt;
  const std::vector<MicroBatch> share = order_.Share(samples, data_group_);
  Prefetcher prefetcher(loader_);
  prefetcher.Enqueue(share);

  at::Tensor loss = at::zeros({1}, model_.compute.dtype(at::kDouble));
  for (size_t i = 0; i < share.size(); ++i) {
    if (const Batch batch = prefetcher.Take(); batch.empty()) {
      model_.runner.Idle(/*training=*/false);
    } else {
      const auto [inputs, target, weight] = Upload(batch);
      loss += SummedError(model_.runner.Predict(inputs), target, weight, batch.grid.tokens());
    }
  }
  ranks_.job.AllReduce(loss).Wait();
  return loss.item<double>() / static_cast<double>(samples.size());
}

Trainer::StepPlan Trainer::EnqueueStep(int64_t step) {
  if (step > job_.steps()) return {};
  const std::vector<Sample> samples = order_.StepSamples(step);
  const std::vector<MicroBatch> share = order_.Share(samples, data_group_);
  prefetcher_.Enqueue(share);
  StepPlan plan{.micro_batches = std::ssize(share)};
  for (const Sample& sample : samples) {
    const ClipShape grid = TokenGrid(model_.wan.shape(), sample.clip.shape);
    plan.tokens += grid.frames * grid.height * grid.width;
  }
  return plan;
}

Trainer::LocalBatch Trainer::Upload(const Batch& batch) const {
  const auto upload = [&](const at::Tensor& tensor) {
    return tensor.to(ranks_.device, tensor.scalar_type(), /*non_blocking=*/true);
  };
  const auto local = [&](const at::Tensor& tokens) {
    return tokens.defined() ? upload(tokens).transpose(0, 1).contiguous() : tokens;
  };
  return {{batch.grid, local(batch.input), upload(batch.text), upload(batch.sigma)},
          local(batch.target),
          local(batch.loss_weight)};
}

void Trainer::AddAttentionFigures(StepResult& result) const {
  const AttentionReport& report = result.attention;
  v1::StepMetrics& metrics = result.metrics;
  metrics.set_stage(report.stage);
  metrics.set_density(report.density);
  if (report.predictor_loss) metrics.set_predictor_loss(*report.predictor_loss);

  const at::Tensor own =
      at::tensor({report.compute_seconds, static_cast<double>(report.bytes_sent)}, at::kDouble);
  const at::Tensor all = at::empty({ranks_.job.size() * 2}, at::kDouble);
  ranks_.job.AllGather(all, own).Wait();
  const double* figures = all.const_data_ptr<double>();
  int64_t bytes = 0;
  for (int rank = 0; rank < ranks_.job.size(); ++rank) {
    metrics.add_rank_attention_seconds(figures[2 * rank]);
    bytes += static_cast<int64_t>(figures[2 * rank + 1]);
  }
  metrics.set_attention_bytes_sent(bytes);
}

v1::DataSummary Summarize(const Manifest& manifest, const ModelShape& shape) {
  const ManifestClip& clip = manifest.example;
  v1::DataSummary summary;
  summary.set_model(manifest.model);
  summary.set_text_tokens(static_cast<int>(manifest.text_tokens));
  summary.set_max_tokens(MaxTokens(shape, manifest));
  summary.set_fingerprint(manifest.fingerprint);
  summary.set_caption(clip.caption);
  summary.set_file(clip.file);
  summary.set_fps(clip.fps);
  for (const auto side : {&ClipShape::frames, &ClipShape::height, &ClipShape::width}) {
    summary.add_shape(static_cast<int>(clip.shape.*side));
    summary.add_stride(static_cast<int>(manifest.stride.*side));
  }
  return summary;
}

}  // namespace dsv::trainer
