#include "worker/train/trainer.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <filesystem>
#include <numeric>
#include <utility>

#include "absl/strings/str_cat.h"
#include "attention/sparsity/controller.h"
#include "attention/sparsity/device.h"
#include "common/run/stored_settings.h"
#include "worker/checkpoint/job_weights.h"
#include "worker/io/random.h"

namespace dsv::trainer {
namespace {

RankModelOptions WithPlan(RankModelOptions options, const planner::MemoryPlan& plan) {
  options.plan = plan;
  options.measures_links = true;
  return options;
}

DataGroups GroupsOf(const v1::JobSpec& job, const ModelShape& shape, const Mesh& mesh) {
  const double density = job.attention() == v1::ATTENTION_DSV ? planner::JobSize{job}.density() : 1;
  const double for_a_token = FamilyOf(shape).Profile(shape).multiply_adds;
  return {.count = mesh.job.size() / mesh.context.size(),
          .own = mesh.job.rank() / mesh.context.size(),
          .share_weights = mesh.GroupsShareWeights(),
          .micro_batch_size = job.training().micro_batch_size(),
          .cost = [shape, density, for_a_token](const ClipShape& clip) {
            const double tokens = TokenGrid(shape, clip).volume();
            return tokens * (for_a_token + 2 * density * tokens * shape.width());
          }};
}

SampleOrder OrderOf(const JobData& data, const v1::JobSpec& job,
                    const std::optional<Checkpoint>& checkpoint) {
  if (!checkpoint) return SampleOrder(data, job.training(), job.seed(), job.steps());
  const v1::CheckpointState& state = checkpoint->state();
  v1::TrainingSpec training = job.training();
  training.set_batch_size(state.job().training().batch_size());
  training.set_bucket_steps(state.job().training().bucket_steps());
  SampleOrder earlier(data, training, job.seed(), state.job().steps(), state.draw_offset(),
                      checkpoint->order_restart());
  return SampleOrder(data, job.training(), job.seed(), job.steps(), DrawOffset(state, job),
                     earlier.RestartFor(state.step(), job.training(), job.steps()));
}

int64_t FinishStepsDone(const Expert& expert) {
  const sparsity::Controller* controller = expert.attention.controller();
  return controller != nullptr ? controller->finish_steps_done() : 0;
}

// Hashes the samples' clips and noise levels. Moving the data's folder does not change the hash.
std::string Fingerprint(const std::vector<Sample>& samples) {
  uint64_t bits = 0;
  for (const Sample& sample : samples) {
    for (const char letter : std::filesystem::path(sample.clip.file).filename().string()) {
      bits = RandomBits(bits, Purpose::kValidation, static_cast<unsigned char>(letter),
                        std::llround(1e6 * sample.sigma));
    }
  }
  return absl::StrCat(absl::Hex(bits, absl::kZeroPad16));
}

}  // namespace

// Splits a step's time into data, forward, backward and update. On a GPU it measures GPU time.
struct Trainer::StepTimer {
  explicit StepTimer(at::Device device)
      : data(device), forward(device), backward(device), update(device) {
    data.Start();
  }

  void Begin(sparsity::Stopwatch& part) {
    std::exchange(running, &part)->Stop();
    part.Start();
  }

  v1::StepTimes Finish() {
    running->Stop();
    v1::StepTimes times;
    times.set_data_seconds(data.Seconds());
    times.set_forward_seconds(forward.Seconds());
    times.set_backward_seconds(backward.Seconds());
    times.set_update_seconds(update.Seconds());
    return times;
  }

  sparsity::Stopwatch data, forward, backward, update;
  sparsity::Stopwatch* running = &data;
};

Trainer::Trainer(const RankModelOptions& options, const JobData& data, const Mesh& mesh,
                 const std::optional<Checkpoint>& checkpoint)
    : job_(options.job),
      mesh_(mesh),
      groups_(GroupsOf(job_, options.shape, mesh)),
      memory_({job_, options.shape, options.max_tokens, data.summary.text_tokens}, mesh),
      model_(WithPlan(options, memory_.plan()), mesh),
      objective_(job_, model_),
      order_(OrderOf(data, job_, checkpoint)),
      loader_(data, options.shape, model_.compute(),
              [this](const Batch& batch) {
                const Expert& expert = *model_.learners()[batch.samples[0].expert];
                return expert.runner.VideoTokens(batch.grid, batch.lengths);
              }),
      prefetcher_(loader_) {
  Restore(checkpoint ? &*checkpoint : nullptr);
  *state_.mutable_job() = job_;
  *state_.mutable_calibration() = model_.learners()[0]->attention.CalibrationMessage();
  *state_.mutable_data() = Summarize(data.summary, options.shape);
  for (const Dataset& dataset : data.datasets) {
    const std::string& trigger = dataset.manifest.trigger;
    if (!trigger.empty() && std::ranges::count(state_.data().triggers(), trigger) == 0) {
      state_.mutable_data()->add_triggers(trigger);
    }
  }
  seconds_saved_.resize(optimizers_.size());
  next_step_ = EnqueueStep(state_.step() + 1);
}

void Trainer::Restore(const Checkpoint* checkpoint) {
  if (checkpoint != nullptr) {
    state_ = checkpoint->state();
    state_.clear_experts();
    state_.set_draw_offset(DrawOffset(checkpoint->state(), job_));
    *state_.mutable_rate_ramp() = RampFrom(checkpoint->state(), job_);
  }
  for (Expert& expert : model_.experts()) {
    const JobWeights weights(job_, expert.spec, *expert.model, checkpoint, Optimizer::kWeight,
                             mesh_.device);
    expert.weights.Load(weights.source());
    const uint64_t fingerprint =
        weights.CheckBase(mesh_.weights,
                          "restore the original weights, or set checkpoint.allow_changed_inputs to "
                          "continue with these");
    if (!expert.spec.learns) continue;

    for (const auto& [name, tensor] : weights.frozen_lora()) {
      frozen_lora_[OfExpert(expert.spec.name, name)] = tensor;
    }
    optimizers_.emplace_back(job_, expert.weights.Masters());
    v1::ExpertState& state = *state_.add_experts();
    if (checkpoint != nullptr) {
      state = checkpoint->StateOf(expert.spec.name);
      RestoreLearner(expert, *checkpoint);
    }
    state.set_name(expert.spec.name);
    state.set_base_fingerprint(fingerprint);
  }
}

void Trainer::RestoreLearner(Expert& expert, const Checkpoint& checkpoint) {
  for (const auto& [slot, buffers] : optimizers_.back().State()) {
    // If the checkpoint has no EMA, the EMA starts from the weights.
    if (slot == Optimizer::kWeight || (slot == Optimizer::kAverage && !checkpoint.HasSlot(slot))) {
      continue;
    }
    expert.weights.Fill(buffers, checkpoint.Slot(expert.spec.name, slot));
  }
  if (job_.attention() == v1::ATTENTION_DSV) {
    expert.attention.LoadState(checkpoint.ReadAttention(expert.spec.name));
  }
}

void Trainer::Save(CheckpointWriter& writer) const {
  SlotSlices slots;
  TensorMap attention;
  for (size_t learner = 0; learner < optimizers_.size(); ++learner) {
    const Expert& expert = *model_.learners()[learner];
    for (const auto& [slot, buffers] : optimizers_[learner].State()) {
      slots[OfExpert(expert.spec.name, slot)] = expert.weights.CopyOut(buffers);
    }
    for (const auto& [name, tensor] : expert.attention.State()) {
      attention[OfExpert(expert.spec.name, name)] = tensor;
    }
  }
  writer.Start({state_, model_.shape(), attention, frozen_lora_, order_.restart()}, slots);
}

StepResult Trainer::Step() {
  const auto start = std::chrono::steady_clock::now();
  const int64_t step = state_.step() + 1;
  const StepPlan plan = std::exchange(next_step_, EnqueueStep(step + 1));
  Expert& expert = *model_.learners()[plan.learner];
  v1::ExpertState& progress = *state_.mutable_experts(plan.learner);
  StepResult result;
  v1::StepMetrics& metrics = result.metrics;
  metrics.set_step(step);
  metrics.set_expert(expert.spec.name);
  metrics.set_tokens(plan.tokens);
  metrics.set_layout_version(expert.attention.layout_version());
  metrics.set_learning_rate(LearningRate(job_, state_.rate_ramp(), step));

  expert.attention.BeginStep(progress.steps() + 1);
  std::optional<Batch> only_batch;
  std::optional<GradientCheck> check = BeginCheck(expert, plan.checked, only_batch);
  // Begin the step again, so that its statistics exclude the gradient check's passes.
  if (check) expert.attention.BeginStep(progress.steps() + 1);
  const attention::CallOptions call = check ? check->StepCall() : attention::CallOptions();
  at::Tensor prediction;
  StepTimer timer(mesh_.device);
  expert.weights.BeginStep(plan.micro_batches - plan.skipped);
  at::Tensor loss = at::zeros({}, model_.compute().dtype(at::kDouble));
  for (int64_t i = 0; i < plan.micro_batches; ++i) {
    if (const Batch batch = only_batch ? *only_batch : prefetcher_.Take(); batch.empty()) {
      expert.runner.Idle(/*training=*/true);
    } else {
      const auto [batch_loss, predicted] = Learn(batch, expert.runner, call, timer);
      loss += batch_loss;
      if (check) prediction = predicted;
    }
  }
  timer.Begin(timer.update);
  const std::vector<at::Tensor> gradients = expert.weights.TakeGradients();
  if (check) check->Finish(prediction, gradients, mesh_, metrics);
  result.attention = expert.attention.EndJobStep();
  Update(plan.learner, gradients, loss, metrics);
  *metrics.mutable_times() = timer.Finish();
  state_.set_step(step);
  progress.set_steps(progress.steps() + 1);

  AddAttentionFigures(plan.learner, result);
  AddRanksFigures(plan.learner, result);
  metrics.set_peak_memory_bytes(PeakBytes(mesh_.device));
  metrics.set_step_seconds(
      std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  return result;
}

std::optional<GradientCheck> Trainer::BeginCheck(Expert& expert, const Sample& sample,
                                                 std::optional<Batch>& only_batch) {
  const auto [frames, height, width] = TokenGrid(model_.shape(), sample.clip.shape);
  if (!GradientCheck::IsDue(expert, {frames, height, width}, sample.sigma)) return std::nullopt;
  if (job_.training().batch_size() == 1 && mesh_.context.size() == mesh_.job.size()) {
    only_batch = prefetcher_.Take();
  }
  const Batch batch = only_batch ? *only_batch : loader_.Load({sample});
  return GradientCheck(expert, objective_, batch, memory_.PlanFor(batch.grid.tokens()),
                       /*is_whole_step=*/only_batch.has_value(), mesh_.device);
}

std::pair<at::Tensor, at::Tensor> Trainer::Learn(const Batch& batch, Runner& runner,
                                                 const attention::CallOptions& call,
                                                 StepTimer& timer) {
  const Pass pass = objective_.MakePass(batch, runner);
  timer.Begin(timer.forward);

  const at::Tensor prediction =
      runner.Forward(pass.inputs, pass.placement, memory_.PlanFor(batch.grid.tokens()), call);
  const at::Tensor loss = pass.SummedError(prediction) / job_.training().batch_size();
  timer.Begin(timer.backward);

  runner.Backward(loss);
  timer.Begin(timer.data);
  return {loss.detach(), prediction.detach()};
}

void Trainer::Update(int learner, const std::vector<at::Tensor>& gradients, const at::Tensor& loss,
                     v1::StepMetrics& metrics) {
  Optimizer& optimizer = optimizers_[learner];
  v1::ExpertState& progress = *state_.mutable_experts(learner);
  const at::Tensor sums = at::stack({loss, SquaredNorm(gradients)});
  if (mesh_.replicas.rank() > 0) sums[1].zero_();
  mesh_.job.AllReduce(sums).Wait();
  optimizer.Update(gradients, /*norm=*/sums[1].sqrt(), /*skip=*/~sums.isfinite().all(),
                   metrics.learning_rate(), progress.updates() + 1);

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
  progress.set_updates(progress.updates() + 1);
  // In the final dense steps the EMA's step count restarts, so that it forgets the sparse weights.
  const int64_t finishing = FinishStepsDone(*model_.learners()[learner]);
  optimizer.UpdateAverage(finishing > 0 ? finishing : progress.updates());
}

void Trainer::Validate(v1::StepMetrics& metrics) {
  const bool dense = RunsDenseAfterTraining(job_);
  const std::optional<double> loss = ValidationLoss(dense);
  if (!loss) return;
  metrics.set_validation_loss(*loss);
  metrics.set_validation_set(Fingerprint(order_.ValidationSamples(job_.validation().max_clips())));
  const auto finishes = [](const Expert* expert) { return FinishStepsDone(*expert) > 0; };
  if (!dense || metrics.stage() != v1::STAGE_SPARSE ||
      std::ranges::any_of(model_.learners(), finishes))
    return;
  metrics.set_sparse_validation_loss(*ValidationLoss(/*dense=*/false));
  // Store only the losses, since timings would make otherwise identical checkpoints differ.
  v1::StepMetrics& comparison = *state_.mutable_last_comparison();
  comparison.set_step(metrics.step());
  comparison.set_validation_loss(metrics.validation_loss());
  comparison.set_sparse_validation_loss(metrics.sparse_validation_loss());
}

std::optional<double> Trainer::ValidationLoss(bool dense) {
  std::vector<Sample> samples = order_.ValidationSamples(job_.validation().max_clips());
  if (samples.empty()) return std::nullopt;
  objective_.ChooseEachExpert(samples);

  at::Tensor loss = at::zeros({1}, model_.compute().dtype(at::kDouble));
  for (int learner = 0; learner < std::ssize(optimizers_); ++learner) {
    std::vector<Sample> own = samples;
    std::erase_if(own, [&](const Sample& sample) { return sample.expert != learner; });
    const std::vector<MicroBatch> share = ShareSamples(groups_, own);
    Prefetcher prefetcher(loader_);
    prefetcher.Enqueue(share);
    Runner& runner = model_.learners()[learner]->runner;
    for (size_t i = 0; i < share.size(); ++i) {
      if (const Batch batch = prefetcher.Take(); batch.empty()) {
        runner.Idle(/*training=*/false);
      } else {
        const Pass pass = objective_.MakePass(batch, runner);
        loss += pass.SummedError(runner.Predict(pass.inputs, pass.placement, {.dense = dense}));
      }
    }
  }
  mesh_.job.AllReduce(loss).Wait();
  return loss.item<double>() / static_cast<double>(samples.size());
}

Trainer::StepPlan Trainer::EnqueueStep(int64_t step) {
  if (step > job_.steps()) return {};
  std::vector<Sample> samples = order_.StepSamples(step);
  objective_.ShareOneExpert(samples);
  const std::vector<MicroBatch> share = ShareSamples(groups_, samples);
  prefetcher_.Enqueue(share);
  StepPlan plan{.learner = samples[0].expert,
                .micro_batches = std::ssize(share),
                .checked = samples[step % std::ssize(samples)]};
  if (!mesh_.GroupsShareWeights()) plan.skipped = std::ranges::count(share, MicroBatch());
  for (const Sample& sample : samples) {
    plan.tokens += TokenGrid(model_.shape(), sample.clip.shape).volume();
  }
  return plan;
}

void Trainer::AddAttentionFigures(int learner, StepResult& result) {
  if (std::optional<v1::SparsitySnapshot>& snapshot = result.attention.snapshot) {
    snapshot = model_.JoinSnapshot(learner, *std::move(snapshot));
    snapshot->set_step(state_.step());
  }
  const AttentionReport& report = result.attention;
  v1::StepMetrics& metrics = result.metrics;
  metrics.set_stage(report.stage);
  metrics.set_density(report.density);
  if (report.error) metrics.set_attention_error(*report.error);
  seconds_saved_[learner] = report.seconds_saved;
  metrics.set_seconds_saved(std::reduce(seconds_saved_.begin(), seconds_saved_.end()));
  if (report.sparse && report.density < 1 && FinishStepsDone(*model_.learners()[learner]) == 0) {
    state_.mutable_last_comparison()->set_stage(v1::STAGE_SPARSE);
  } else {
    state_.clear_last_comparison();
  }
  if (report.predictor_loss) metrics.set_predictor_loss(*report.predictor_loss);
}

void Trainer::AddRanksFigures(int learner, StepResult& result) const {
  enum Figure { kSeconds, kAttentionBytes, kBytesBetweenNodes, kWeightBytes, kFigures };
  const at::Tensor own = at::tensor(
      {result.attention.compute_seconds, static_cast<double>(result.attention.bytes_sent),
       static_cast<double>(result.attention.bytes_between_nodes),
       static_cast<double>(model_.learners()[learner]->weights.bytes_sent())},
      at::kDouble);
  const at::Tensor all = at::empty({mesh_.job.size(), kFigures}, at::kDouble);
  mesh_.job.AllGather(all, own).Wait();
  v1::StepMetrics& metrics = result.metrics;
  for (int rank = 0; rank < mesh_.job.size(); ++rank) {
    metrics.add_rank_attention_seconds(all.accessor<double, 2>()[rank][kSeconds]);
  }
  const at::Tensor sums = all.sum(0);
  metrics.set_attention_bytes_sent(sums[kAttentionBytes].item<int64_t>());
  metrics.set_attention_bytes_between_nodes(sums[kBytesBetweenNodes].item<int64_t>());
  metrics.set_weight_bytes_sent(sums[kWeightBytes].item<int64_t>());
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
