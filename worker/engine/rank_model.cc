#include "worker/engine/rank_model.h"

#include <ATen/ATen.h>

namespace dsv::trainer {
namespace {

at::ScalarType ComputeType(v1::Precision precision, at::Device device) {
  switch (precision) {
    case v1::PRECISION_BF16:
      return at::kBFloat16;
    case v1::PRECISION_FP32:
      return at::kFloat;
    case v1::PRECISION_FP64:
      return at::kDouble;
    default:
      return device.is_cpu() ? at::kFloat : at::kBFloat16;
  }
}

Trained TrainedPart(const RankModelOptions& options) {
  if (!options.training) return Trained::kNone;
  return options.job.lora().rank() > 0 ? Trained::kAdapters : Trained::kAll;
}

JobAttentionOptions AttentionOptions(const RankModelOptions& options,
                                     const at::TensorOptions& compute) {
  const v1::JobSpec& job = options.job;
  return {.blocks = options.shape.blocks,
          .heads = options.shape.heads,
          .head_dim = options.shape.head_dim,
          .device = compute.device(),
          .dtype = compute.dtype().toScalarType(),
          .sparsity =
              job.attention() == v1::ATTENTION_DSV ? std::optional(job.sparsity()) : std::nullopt,
          .layout_policy = job.parallel().layout(),
          .seed = static_cast<uint64_t>(job.seed()),
          .steps = job.steps(),
          .max_tokens = options.max_tokens,
          .calibration = options.calibration};
}

}  // namespace

RankModel::RankModel(const RankModelOptions& options, const Ranks& ranks)
    : compute(at::device(ranks.device)
                  .dtype(ComputeType(options.job.training().precision(), ranks.device))),
      wan(options.shape, LoraOf(options.job)),
      weights(wan.parameters(), TrainedPart(options), compute, ranks.job),
      attention(AttentionOptions(options, compute), ranks.job, ranks.context),
      runner(wan, weights, attention, options.on_block) {}

model::LoraOptions LoraOf(const v1::JobSpec& job) {
  const v1::LoraSpec& lora = job.lora();
  return {.rank = lora.rank(),
          .scale = lora.rank() > 0 && lora.has_alpha() ? lora.alpha() / lora.rank() : 1};
}

void Fill(const std::vector<Slice>& slices, const WeightSource& source) {
  for (const Slice& slice : slices) {
    slice.values.copy_(source(*slice.parameter, slice.begin, slice.values.numel()));
  }
}

}  // namespace dsv::trainer
