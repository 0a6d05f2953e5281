#include "planner/sizing/memory_counter.h"

#include <algorithm>
#include <cmath>

#include "attention/layout/defaults.h"

namespace dsv::planner {
namespace {

// The bytes of one FP8 weight, with its share of a scale.
constexpr double kFp8Bytes = 1 + 2.0 / kFp8WeightsPerScale;

}  // namespace

MemoryCounter::MemoryCounter(const JobSize& job, double memory_bytes)
    : job_(job),
      model_(job.model),
      profile_(FamilyOf(model_).Profile(model_)),
      memory_bytes_(memory_bytes),
      lora_(job.spec.lora().rank() > 0),
      shards_(job.mesh().weight_shards),
      split_(job.mesh().tensor_parallel),
      trained_per_block_(lora_ ? 0 : profile_.block_parameters) {
  for (const BlockLayer& layer : AdaptedLayers(job.spec, model_)) {
    trained_per_block_ += job.spec.lora().rank() * (layer.inputs + layer.outputs);
  }
  const int64_t sequence = job.tokens + profile_.global_tokens;
  const double groups = std::ceil(static_cast<double>(sequence) / job.group_size());
  const double tokens = std::ceil(groups / job.group_ranks()) * job.group_size();
  rows_ = std::min<double>(tokens, sequence) * job.clips();
}

MemoryEstimate MemoryCounter::Estimate(const MemoryPlan& plan) const {
  const bool recomputes = plan.kept_blocks == 0;
  // A trained weight needs a buffer for its gradient. A weight with a LoRA needs two copies: one
  // with the LoRA merged in, and that copy multiplied by the block's gate, which scales the layer's
  // output.
  const double weights =
      (lora_ ? 2 * job_.element_bytes() : ExactBytes()) * model_.width() * model_.ffn_dim / split_;
  const bool in_fp8 = job_.spec.training().precision() == v1::PRECISION_FP8;
  // FP8 copies the hidden layer's gradient. Where the weights' gradients are in FP8 too, it also
  // copies the hidden layer itself.
  const int fp8_copies = lora_ || split_ > 1 ? 1 : 2;
  const double scratch = weights + (in_fp8 ? fp8_copies * Hidden() / 2 : 0);
  // These are the gradients of the input and of attention's output and, with several ranks, the
  // send buffers of Q, O, dO, K and V.
  const int around = job_.group_ranks() > 1 ? 2 + 5 : 2;
  return {
      .state_bytes = StateBytes(plan),
      .saved_bytes = SavedBytes(plan),
      .mlp_bytes = (recomputes ? SecondHalf() : 0) + Activation() + Gathered() + Hidden() + scratch,
      .around_attention_bytes = (recomputes ? FirstHalf() : -SecondHalf()) + around * Activation(),
      .attention_bytes = AttentionBytes(FootprintOf(job_)),
      .host_bytes = HeldExperts(job_.spec) * plan.streamed_blocks * FrozenBlock() +
                    2 * Activation() * Offloaded(plan) + Selections() - SelectionsOnDevice()};
}

double MemoryCounter::SamplingBytes(int64_t streamed_blocks) const {
  const int experts = job_.spec.model().has_experts() ? 2 : 1;
  // These are the noise, the solver's history, the flows, and RoPE's table in two precisions.
  const double videos = rows_ * ExactBytes() * (8 * model_.patch_values() + 5 * model_.head_dim);
  return experts * (FrozenBytes(streamed_blocks) + job_.element_bytes() * Adapters()) +
         FrozenInUse(streamed_blocks) + videos + UnfusedNorms() +
         std::max(8 * Activation(), 5 * Activation() + 2 * Hidden());
}

double MemoryCounter::FetchedRowBytes(bool with_room) const {
  const double row = static_cast<double>(model_.head_dim) * job_.element_bytes();
  const double even = AttentionBytes({.bytes_per_query = 2 * row, .bytes_per_key = 2 * row});
  if (!with_room || job_.spec.parallel().layout() != v1::LAYOUT_POLICY_PLANNED) return even;
  const double heads = std::ceil(static_cast<double>(model_.heads) / job_.group_ranks());
  return even * (1.25 * heads + 1.5) / heads;
}

// The MLP's hidden activation.
double MemoryCounter::Hidden() const { return rows_ * model_.ffn_dim * job_.element_bytes(); }

double MemoryCounter::Text() const {
  return static_cast<double>(job_.text_tokens) * job_.clips() * model_.width() *
         job_.element_bytes();
}

// Each half of a block, before and after its self-attention, has three norms. The CPU's are not
// fused, and keep an activation each.
double MemoryCounter::UnfusedNorms() const { return job_.on_cpu() ? 3 * Activation() : 0; }

// Returns the size of an activation that is gathered over the tensor-parallel group. A
// tensor-parallel layer saves that as its input, instead of only this rank's tokens, and each
// attention's output is kept a second time, split by channels.
double MemoryCounter::Gathered() const { return split_ > 1 ? split_ * Activation() : 0; }

// FirstHalf and SecondHalf return the bytes that a block saves for its backward pass before and
// after its self-attention, if it does not recompute them.
double MemoryCounter::FirstHalf() const {
  return (profile_.before_attention + split_ - 1) * Activation() + UnfusedNorms();
}

double MemoryCounter::SecondHalf() const {
  const double split = split_ > 1 ? (profile_.tensor_exchanges - 1) * split_ : 0;
  return (profile_.after_attention + split) * Activation() + Hidden() + 3 * Text() + UnfusedNorms();
}

double MemoryCounter::Adapters() const { return lora_ ? model_.blocks * trained_per_block_ : 0; }

// The trained parameters of one block that the rank uses. Tensor parallelism splits only half of
// each LoRA, so those are counted whole.
double MemoryCounter::TrainedInBlock() const { return trained_per_block_ / (lora_ ? 1 : split_); }

double MemoryCounter::Trained() const { return lora_ ? Adapters() : CountParameters(model_); }

bool MemoryCounter::Fp8() const { return job_.spec.training().frozen_weights() == "fp8"; }

// The rank's shard of one frozen block.
double MemoryCounter::FrozenBlock() const {
  return (Fp8() ? kFp8Bytes : job_.element_bytes()) * profile_.block_parameters / shards_;
}

// The rank's shard of the frozen weights that stay on the device.
double MemoryCounter::FrozenBytes(int64_t streamed_blocks) const {
  return OutsideBlocks() / shards_ + (model_.blocks - streamed_blocks) * FrozenBlock();
}

double MemoryCounter::OutsideBlocks() const {
  return static_cast<double>(job_.element_bytes()) * profile_.other_parameters +
         (ExactBytes() - job_.element_bytes()) * profile_.precise_parameters;
}

// The running block's weights in the compute type, and the next block's while they are copied in.
double MemoryCounter::FrozenInUse(int64_t streamed_blocks) const {
  const double widened = Fp8() ? job_.element_bytes() * profile_.block_parameters / shards_ : 0;
  return widened + (streamed_blocks > 0 ? (Fp8() ? 1 : 2) * FrozenBlock() : 0);
}

double MemoryCounter::StateBytes(const MemoryPlan& plan) const {
  const int64_t streamed_blocks = plan.streamed_blocks;
  const int trained_experts = TrainedExperts(job_.spec.model());
  const int frozen_experts = HeldExperts(job_.spec) - (lora_ ? 0 : trained_experts);
  const int copies = job_.spec.training().ema_decay() > 0 ? 4 : 3;
  const double shard = trained_experts * copies * ExactBytes() * Trained() / shards_ +
                       frozen_experts * FrozenBytes(streamed_blocks) + FrozenInUse(streamed_blocks);
  const double element = job_.element_bytes();
  if (shards_ == 1) {
    const double cast =
        trained_per_block_ + (lora_ ? 0 : profile_.other_parameters - profile_.precise_parameters);
    return shard + (element < ExactBytes() ? element * cast : 0);
  }
  const double outside = OutsideBlocks() + (lora_ ? 0 : ExactBytes() * profile_.other_parameters);
  if (shards_ == split_ && !lora_) {
    return shard + outside + (element < ExactBytes() ? element * TrainedInBlock() : 0);
  }
  // The next block's weights arrive while the last block's gradients leave.
  const double gathered = shards_ > split_ ? 2 * profile_.block_parameters / split_ : 0;
  const int64_t gradients =
      std::min(2 + plan.accumulated_blocks, std::max<int64_t>(2, model_.blocks));
  return shard + outside + element * gathered + ExactBytes() * gradients * TrainedInBlock();
}

int64_t MemoryCounter::Offloaded(const MemoryPlan& plan) const {
  return job_.on_cpu() ? 0 : std::min(plan.offloaded_blocks, model_.blocks - plan.kept_blocks);
}

// Sparse attention records which keys it selected, with one bit for each head, query group and key.
double MemoryCounter::Selections() const {
  if (job_.spec.attention() == v1::ATTENTION_DENSE) return 0;
  return rows_ / job_.group_size() * job_.tokens * model_.heads * model_.blocks / 8;
}

double MemoryCounter::SelectionsOnDevice() const {
  return std::min(Selections(), layout::kSelectionMemoryShare * memory_bytes_);
}

double MemoryCounter::SavedBytes(const MemoryPlan& plan) const {
  // Even a recomputed block keeps its input, and attention's output and log-sum-exps. Two of the
  // offloaded blocks are on the device at a time: the one that runs, and the one being fetched.
  const int64_t staying =
      std::max(model_.blocks - Offloaded(plan), std::min<int64_t>(2, model_.blocks));
  const double saved =
      staying * 2 * Activation() + model_.blocks * ExactBytes() * rows_ * model_.heads +
      plan.kept_blocks * (FirstHalf() + SecondHalf()) +
      static_cast<double>(model_.blocks) * plan.kept_row_bytes + SelectionsOnDevice();
  const double gradients = ExactBytes() * Trained() / shards_;
  // These are the noisy patches, the target, the error, RoPE's table, and the text's embedding
  // with its gradient.
  const double inputs =
      rows_ * ExactBytes() * (3 * model_.patch_values() + model_.head_dim) + 4 * Text();
  // With one micro-batch in a step, each block's gradients are allocated only as its activations
  // are freed. With more, all the gradients exist while later micro-batches save activations.
  if (job_.passes() > 1) return inputs + saved + gradients;
  return inputs + std::max(saved, gradients) + std::min(saved, gradients) / model_.blocks;
}

double MemoryCounter::AttentionBytes(const layout::AttentionFootprint& footprint) const {
  const double all_rows = static_cast<double>(job_.tokens + profile_.global_tokens) * job_.clips();
  const double heads = model_.heads;
  if (job_.spec.parallel().layout() == v1::LAYOUT_POLICY_ALL_GATHER) {
    return heads * (rows_ * footprint.bytes_per_query + all_rows * footprint.bytes_per_key);
  }
  return std::ceil(heads / job_.group_ranks()) * all_rows *
         (footprint.bytes_per_query + footprint.bytes_per_key);
}

double MemoryCounter::ExactBytes() const { return std::max(4, job_.element_bytes()); }

layout::AttentionFootprint FootprintOf(const JobSize& job) {
  const double row = static_cast<double>(job.model.head_dim) * job.element_bytes();
  // The kernels turn the keys that each query group selected into a list of 32-bit indices.
  const double lists = job.spec.attention() == v1::ATTENTION_DENSE
                           ? 0
                           : 4 * job.density() * job.tokens / job.group_size();
  if (job.group_ranks() > 1) {
    const layout::AttentionFootprint rows = layout::ExchangeFootprint(row);
    return {.bytes_per_query = rows.bytes_per_query + lists, .bytes_per_key = rows.bytes_per_key};
  }
  // A lone rank holds dQ, dK and dV, and fp32 sums of the last two.
  return {.bytes_per_query = row + lists,
          .bytes_per_key = 2 * (row + std::max(4, job.element_bytes()) * job.model.head_dim)};
}

}  // namespace dsv::planner
