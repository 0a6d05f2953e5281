#include "planner/sizing/memory_counter.h"

#include <algorithm>
#include <cmath>

#include "attention/layout/defaults.h"

namespace dsv::planner {
namespace {

// The bytes per FP8 weight, including the 2-byte scale that kFp8WeightsPerScale weights share.
constexpr double kFp8Bytes = 1 + 2.0 / kFp8WeightsPerScale;

}  // namespace

MemoryCounter::MemoryCounter(const JobSize& job, double memory_bytes)
    : job_(job),
      model_(job.model),
      profile_(FamilyOf(model_).Profile(model_)),
      memory_bytes_(memory_bytes),
      lora_(job.spec.lora().rank() > 0),
      shards_(job.mesh().weight_shards),
      tensor_parallel_(job.mesh().tensor_parallel),
      trained_per_block_(lora_ ? 0 : profile_.block_parameters) {
  for (const BlockLayer& layer : AdaptedLayers(job.spec, model_)) {
    trained_per_block_ += job.spec.lora().rank() * (layer.inputs + layer.outputs);
  }
  const int64_t sequence = job.tokens + profile_.global_tokens;
  const double groups = std::ceil(static_cast<double>(sequence) / job.group_size());
  const double tokens = std::ceil(groups / job.group_ranks()) * job.group_size();
  tokens_ = std::min<double>(tokens, sequence) * job.clips();
}

MemoryEstimate MemoryCounter::Estimate(const MemoryPlan& plan) const {
  const bool recomputes = plan.kept_blocks == 0;
  // `weights` is the temporary memory for one of the MLP's weight matrices. Full training needs a
  // buffer for the matrix's gradient. LoRA training needs two copies of the matrix with the LoRA
  // merged in, one of which is also multiplied by the block's adaLN gate.
  const double weights = (lora_ ? 2 * job_.element_bytes() : job_.master_bytes()) * model_.width() *
                         model_.ffn_dim / tensor_parallel_;
  const bool in_fp8 = job_.spec.training().precision() == v1::PRECISION_FP8;
  // FP8 training makes an FP8 copy of the gradient of the MLP's hidden activation. Without LoRA or
  // tensor parallelism it also copies the hidden activation, to compute weight gradients in FP8.
  const int fp8_copies = lora_ || tensor_parallel_ > 1 ? 1 : 2;
  const double scratch = weights + (in_fp8 ? fp8_copies * MlpHiddenBytes() / 2 : 0);
  // The number of extra activation-sized tensors during attention's backward pass. Two are the
  // gradients of the block's input and of attention's output (dO). If several ranks share a clip,
  // five more are the send buffers for Q, K, V, the output and dO.
  const int around = job_.group_ranks() > 1 ? 2 + 5 : 2;
  return {
      .state_bytes = StateBytes(plan),
      .saved_bytes = SavedBytes(plan),
      .mlp_bytes = (recomputes ? SavedAfterAttention() : 0) + Activation() + GatheredActivation() +
                   MlpHiddenBytes() + scratch,
      .around_attention_bytes =
          (recomputes ? SavedBeforeAttention() : -SavedAfterAttention()) + around * Activation(),
      .attention_bytes = AttentionBytes(FootprintOf(job_)),
      .host_bytes = HeldExperts(job_.spec) * plan.streamed_blocks * FrozenBlock() +
                    2 * Activation() * OffloadedBlocks(plan) + Selections() - SelectionsOnDevice()};
}

double MemoryCounter::SamplingBytes(int64_t streamed_blocks) const {
  const int experts = job_.spec.model().has_experts() ? 2 : 1;
  // `videos` counts the noise, the solver's history, the predictions and two RoPE tables.
  const double videos =
      tokens_ * job_.master_bytes() * (8 * model_.patch_values() + 5 * model_.head_dim);
  return experts * (FrozenBytes(streamed_blocks) + job_.element_bytes() * Adapters()) +
         FrozenCopyBytes(streamed_blocks) + videos + UnfusedNorms() +
         std::max(8 * Activation(), 5 * Activation() + 2 * MlpHiddenBytes());
}

double MemoryCounter::FetchedRowBytes(bool with_margin) const {
  const double row = static_cast<double>(model_.head_dim) * job_.element_bytes();
  const double even = AttentionBytes({.bytes_per_query = 2 * row, .bytes_per_key = 2 * row});
  if (!with_margin || job_.spec.parallel().layout() != v1::LAYOUT_POLICY_PLANNED) return even;
  const double heads = std::ceil(static_cast<double>(model_.heads) / job_.group_ranks());
  return even * (1.25 * heads + 1.5) / heads;
}

double MemoryCounter::MlpHiddenBytes() const {
  return tokens_ * model_.ffn_dim * job_.element_bytes();
}

double MemoryCounter::TextBytes() const {
  return static_cast<double>(job_.text_tokens) * job_.clips() * model_.width() *
         job_.element_bytes();
}

// Returns the bytes saved for the backward pass by the three normalisation layers on one side of a
// block's self-attention. Only on the CPU, where the layers are not fused, does each save a tensor.
double MemoryCounter::UnfusedNorms() const { return job_.on_cpu() ? 3 * Activation() : 0; }

// Returns the bytes of the all-gathered input that a tensor-parallel layer saves, or 0 if none.
double MemoryCounter::GatheredActivation() const {
  return tensor_parallel_ > 1 ? tensor_parallel_ * Activation() : 0;
}

// SavedBeforeAttention and SavedAfterAttention return the bytes that the layers before and after
// self-attention save for the backward pass, in a block that is not recomputed.
double MemoryCounter::SavedBeforeAttention() const {
  return (profile_.before_attention + tensor_parallel_ - 1) * Activation() + UnfusedNorms();
}

double MemoryCounter::SavedAfterAttention() const {
  const double gathered =
      tensor_parallel_ > 1 ? (profile_.tensor_exchanges - 1) * tensor_parallel_ : 0;
  return (profile_.after_attention + gathered) * Activation() + MlpHiddenBytes() + 3 * TextBytes() +
         UnfusedNorms();
}

double MemoryCounter::Adapters() const { return lora_ ? model_.blocks * trained_per_block_ : 0; }

// Returns the number of a block's trainable parameters that this rank computes with. Tensor
// parallelism splits only one of a LoRA's two matrices, so we count LoRAs at their full size.
double MemoryCounter::TrainedInBlock() const {
  return trained_per_block_ / (lora_ ? 1 : tensor_parallel_);
}

double MemoryCounter::Trained() const { return lora_ ? Adapters() : CountParameters(model_); }

bool MemoryCounter::Fp8() const { return job_.spec.training().frozen_weights() == "fp8"; }

double MemoryCounter::FrozenBlock() const {
  return (Fp8() ? kFp8Bytes : job_.element_bytes()) * profile_.block_parameters / shards_;
}

double MemoryCounter::FrozenBytes(int64_t streamed_blocks) const {
  return OutsideBlocks() / shards_ + (model_.blocks - streamed_blocks) * FrozenBlock();
}

double MemoryCounter::OutsideBlocks() const {
  return static_cast<double>(job_.element_bytes()) * profile_.other_parameters +
         (job_.master_bytes() - job_.element_bytes()) * profile_.precise_parameters;
}

// Returns the bytes of the temporary copies of frozen weights, made from FP8 or from host memory.
double MemoryCounter::FrozenCopyBytes(int64_t streamed_blocks) const {
  const double widened = Fp8() ? job_.element_bytes() * profile_.block_parameters / shards_ : 0;
  return widened + (streamed_blocks > 0 ? (Fp8() ? 1 : 2) * FrozenBlock() : 0);
}

double MemoryCounter::StateBytes(const MemoryPlan& plan) const {
  const int64_t streamed_blocks = plan.streamed_blocks;
  const int trained_experts = TrainedExperts(job_.spec.model());
  const int frozen_experts = HeldExperts(job_.spec) - (lora_ ? 0 : trained_experts);
  const int copies = job_.spec.training().ema_decay() > 0 ? 4 : 3;
  const double shard = trained_experts * copies * job_.master_bytes() * Trained() / shards_ +
                       frozen_experts * FrozenBytes(streamed_blocks) +
                       FrozenCopyBytes(streamed_blocks);
  const double element = job_.element_bytes();
  if (shards_ == 1) {
    const double cast =
        trained_per_block_ + (lora_ ? 0 : profile_.other_parameters - profile_.precise_parameters);
    return shard + (element < job_.master_bytes() ? element * cast : 0);
  }
  const double outside =
      OutsideBlocks() + (lora_ ? 0 : job_.master_bytes() * profile_.other_parameters);
  if (shards_ == tensor_parallel_ && !lora_) {
    return shard + outside + (element < job_.master_bytes() ? element * TrainedInBlock() : 0);
  }
  // Two blocks' weights and gradients are unsharded at once, because FSDP gathers the next block's
  // weights and reduces the previous block's gradients while the current block runs.
  const double gathered =
      shards_ > tensor_parallel_ ? 2 * profile_.block_parameters / tensor_parallel_ : 0;
  const int64_t gradients =
      std::min(2 + plan.accumulated_blocks, std::max<int64_t>(2, model_.blocks));
  return shard + outside + element * gathered + job_.master_bytes() * gradients * TrainedInBlock();
}

int64_t MemoryCounter::OffloadedBlocks(const MemoryPlan& plan) const {
  return job_.on_cpu() ? 0 : std::min(plan.offloaded_blocks, model_.blocks - plan.kept_blocks);
}

// Returns the bytes of the bit masks in which sparse attention saves its selected keys for the
// backward pass. The masks have one bit for each combination of block, head, query group and key.
double MemoryCounter::Selections() const {
  if (job_.spec.attention() == v1::ATTENTION_DENSE) return 0;
  return tokens_ / job_.group_size() * job_.tokens * model_.heads * model_.blocks / 8;
}

double MemoryCounter::SelectionsOnDevice() const {
  return std::min(Selections(), layout::kSelectionMemoryShare * memory_bytes_);
}

double MemoryCounter::SavedBytes(const MemoryPlan& plan) const {
  // Even a recomputed block saves its input, attention's output and attention's log-sum-exps.
  // However many blocks offload their activations, at least two blocks' activations are on the
  // device: the running block's, and those being copied back for the next block.
  const int64_t staying =
      std::max(model_.blocks - OffloadedBlocks(plan), std::min<int64_t>(2, model_.blocks));
  const double saved =
      staying * 2 * Activation() + model_.blocks * job_.master_bytes() * tokens_ * model_.heads +
      plan.kept_blocks * (SavedBeforeAttention() + SavedAfterAttention()) +
      static_cast<double>(model_.blocks) * plan.kept_row_bytes + SelectionsOnDevice();
  const double gradients = job_.master_bytes() * Trained() / shards_;
  // `inputs` is the bytes of the noisy input, the training target, the prediction's error, the RoPE
  // table, the text embedding and the embedding's gradient.
  const double inputs =
      tokens_ * job_.master_bytes() * (3 * model_.patch_values() + model_.head_dim) +
      4 * TextBytes();
  // With one micro-batch per step, a block's gradients are allocated only as its activations are
  // freed. With several micro-batches, all gradients stay allocated beside the activations.
  if (job_.passes() > 1) return inputs + saved + gradients;
  return inputs + std::max(saved, gradients) + std::min(saved, gradients) / model_.blocks;
}

double MemoryCounter::AttentionBytes(const layout::AttentionFootprint& footprint) const {
  const double all_tokens =
      static_cast<double>(job_.tokens + profile_.global_tokens) * job_.clips();
  const double heads = model_.heads;
  if (job_.spec.parallel().layout() == v1::LAYOUT_POLICY_ALL_GATHER) {
    return heads * (tokens_ * footprint.bytes_per_query + all_tokens * footprint.bytes_per_key);
  }
  return std::ceil(heads / job_.group_ranks()) * all_tokens *
         (footprint.bytes_per_query + footprint.bytes_per_key);
}

}  // namespace dsv::planner
