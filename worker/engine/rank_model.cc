#include "worker/engine/rank_model.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "kernels/fp8.h"
#include "kernels/self_check.h"
#include "models/timesteps.h"
#include "planner/live/layout_protos.h"
#include "worker/io/errors.h"

namespace dsv::trainer {
namespace {

at::ScalarType ComputeType(v1::Precision precision, at::Device device) {
  switch (precision) {
    case v1::PRECISION_BF16:
    case v1::PRECISION_FP8:
      return at::kBFloat16;
    case v1::PRECISION_FP32:
      return at::kFloat;
    case v1::PRECISION_FP64:
      return at::kDouble;
    default:
      return device.is_cpu() ? at::kFloat : at::kBFloat16;
  }
}

Trained TrainedPart(const ExpertSpec& expert, const RankModelOptions& options) {
  if (!options.training || !expert.learns) return Trained::kNone;
  return options.job.lora().rank() > 0 ? Trained::kAdapters : Trained::kAll;
}

// Returns the expected number of the job's steps that train `expert`. An expert schedules its
// switches between dense and sparse attention by counting only those steps.
int64_t StepsOf(const ExpertSpec& expert, const v1::JobSpec& job) {
  if (TrainedExperts(job.model()) == 1) return job.steps();
  const auto [least, most] = TimestepQuantiles(expert, job);
  return std::max<int64_t>(1, std::llround((most - least) * job.steps()));
}

attention::SelfAttentionOptions AttentionOptions(const ExpertSpec& expert,
                                                 const RankModelOptions& options,
                                                 const at::TensorOptions& compute,
                                                 const Mesh& mesh) {
  const v1::JobSpec& job = options.job;
  const bool sparse = job.attention() == v1::ATTENTION_DSV && expert.learns;
  return {.blocks = options.shape.blocks,
          .heads = options.shape.heads,
          .head_dim = options.shape.head_dim,
          .device = compute.device(),
          .dtype = compute.dtype().toScalarType(),
          .sparsity = sparse ? std::optional(SettingsOf(job.sparsity())) : std::nullopt,
          .seed = static_cast<uint64_t>(job.seed()),
          .steps = StepsOf(expert, job),
          .max_tokens = options.max_tokens,
          .measures_links = options.measures_links && expert.learns,
          .nodes = mesh.ContextNodes(),
          .kept_row_bytes = options.plan.kept_row_bytes};
}

}  // namespace

Expert::Expert(ExpertSpec which, const RankModelOptions& options, const at::TensorOptions& compute,
               const Mesh& mesh)
    : spec(std::move(which)),
      tensor_ranks(mesh.tensor),
      model(model::MakeModel(
          options.shape,
          {.lora = spec.learns ? LoraOf(options.job, options.shape) : model::LoraOptions(),
           .tensor_group = mesh.tensor.size() > 1 ? &tensor_ranks : nullptr})),
      weights(model->parameters(), TrainedPart(spec, options),
              {.fp8 = options.job.training().frozen_weights() == "fp8",
               .fp8_products = options.job.training().precision() == v1::PRECISION_FP8,
               .first_streamed_block = options.shape.blocks - options.plan.streamed_blocks,
               .accumulated_blocks = options.plan.accumulated_blocks},
              compute, mesh),
      attention(AttentionOptions(spec, options, compute, mesh), options.job.parallel().layout(),
                options.calibration, mesh.job, mesh.context),
      runner(*model, weights, attention, mesh, compute, options.on_block) {}

RankModel::RankModel(RankModelOptions options, const Mesh& mesh)
    : compute_(at::device(mesh.device)
                   .dtype(ComputeType(options.job.training().precision(), mesh.device))),
      context_ranks_(mesh.context.size()) {
  if (options.training && options.job.training().precision() == v1::PRECISION_FP8) {
    if (!kernels::HasFp8(mesh.device)) {
      throw JobError(
          "training.precision is fp8, which needs an Ada, Hopper or Blackwell GPU; use bf16");
    }
    kernels::CheckFp8Products(mesh.device);
  }
  for (const ExpertSpec& spec : ExpertsOf(options.job.model())) {
    if (!spec.learns && options.training && !DrawsSamples(options.job)) continue;
    Expert& expert = experts_.emplace_back(spec, options, compute_, mesh);
    if (!spec.learns) continue;
    learners_.push_back(&expert);
    options.calibration = expert.attention.CalibrationMessage();
    options.measures_links = false;
  }
  snapshots_.resize(learners_.size());
}

Expert& RankModel::ExpertFor(double sigma) {
  return sigma >= experts_.front().spec.least_sigma ? experts_.front() : experts_.back();
}

v1::AttentionShape RankModel::AttentionMessage(const RankMemory& memory) const {
  const layout::AttentionShape expected = memory.job().attention();
  layout::AttentionShape shape = learners_[0]->attention.Shape();
  shape.blocks *= static_cast<int>(learners_.size());
  // Attention does not know the batch size (`clips`) or the number of non-video tokens
  // (`global_tokens`) until the first step, so take both from the job's settings.
  shape.clips = expected.clips;
  shape.global_tokens = expected.global_tokens;
  shape.spare_bytes = memory.layout_spare_bytes();
  return planner::ToProto(shape, context_ranks_, memory.job().passes());
}

absl::Status RankModel::SetLayout(const v1::Layout& layout) {
  if (learners_.size() == 1) return learners_[0]->attention.SetLayout(layout);
  const int blocks = static_cast<int>(shape().blocks);
  absl::Status status =
      planner::ValidateLayout(layout, {blocks * static_cast<int>(learners_.size()),
                                       static_cast<int>(shape().heads), context_ranks_});
  for (size_t i = 0; i < learners_.size() && status.ok(); ++i) {
    v1::Layout own = layout;
    const auto first = layout.blocks().begin() + i * blocks;
    own.mutable_blocks()->Assign(first, first + blocks);
    status = learners_[i]->attention.SetLayout(own);
  }
  return status;
}

v1::SparsitySnapshot RankModel::JoinSnapshot(size_t learner, v1::SparsitySnapshot snapshot) {
  snapshots_[learner] = snapshot;
  snapshot.clear_blocks();
  // `band_shares` lists the fraction of the clips in each range of noise levels. A snapshot has
  // only one such list, which cannot describe two experts that train on different noise levels.
  if (learners_.size() > 1) snapshot.clear_band_shares();
  v1::BlockSparsity unprofiled;
  for (int64_t index = 0; index < shape().heads; ++index) {
    v1::HeadSparsity& head = *unprofiled.add_heads();
    head.set_density(1);
    head.set_kept_mass(1);
    head.set_dense(true);
  }
  for (const v1::SparsitySnapshot& each : snapshots_) {
    if (each.stage() == v1::STAGE_SPARSE) snapshot.set_stage(v1::STAGE_SPARSE);
    for (int block = 0; block < shape().blocks; ++block) {
      *snapshot.add_blocks() = each.blocks().empty() ? unprofiled : each.blocks(block);
    }
  }
  return snapshot;
}

model::LoraOptions LoraOf(const v1::JobSpec& job, const ModelShape& shape) {
  const v1::LoraSpec& lora = job.lora();
  model::LoraOptions options{
      .rank = lora.rank(),
      .scale = lora.rank() > 0 && lora.has_alpha() ? lora.alpha() / lora.rank() : 1};
  for (const BlockLayer& layer : AdaptedLayers(job, shape)) options.layers.push_back(layer.name);
  return options;
}

QuantileRange TimestepQuantiles(const ExpertSpec& expert, const v1::JobSpec& job) {
  const Timesteps timesteps(job.training());
  return {timesteps.QuantileOf(expert.least_sigma), timesteps.QuantileOf(expert.most_sigma)};
}

}  // namespace dsv::trainer
