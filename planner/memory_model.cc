#include "planner/memory_model.h"

#include <algorithm>
#include <cmath>

#include "attention/layout/defaults.h"
#include "planner/offload.h"

namespace dsv::planner {
namespace {

// Master weights, gradients and sums are fp32, or fp64 in an fp64 job.
double ExactBytes(const JobSize& job) { return std::max(4, job.element_bytes()); }

bool UsesLora(const JobSize& job) { return job.spec.lora().rank() > 0; }

// Of one block.
double TrainedBlockParameters(const JobSize& job) {
  if (!UsesLora(job)) return CountBlockParameters(job.model);
  // Eight square layers, and the MLP's two.
  return job.spec.lora().rank() * (18.0 * job.model.width() + 2.0 * job.model.ffn_dim);
}

double TrainedParameters(const JobSize& job) {
  return UsesLora(job) ? job.model.blocks * TrainedBlockParameters(job)
                       : CountParameters(job.model);
}

double StateBytes(const JobSize& job) {
  const int ranks = job.spec.parallel().ranks();
  const double element = job.element_bytes();
  const double all = CountParameters(job.model);
  const double block = CountBlockParameters(job.model);
  const double outside_blocks = all - job.model.blocks * block;
  const int copies = job.spec.training().ema_decay() > 0 ? 4 : 3;
  const double shard =
      (copies * ExactBytes(job) * TrainedParameters(job) + (UsesLora(job) ? element * all : 0)) /
      ranks;
  if (ranks == 1) {
    const bool cast = element < ExactBytes(job) && !UsesLora(job);
    return shard + (cast ? element * (block + outside_blocks) : 0);
  }
  // The next block's weights arrive while the last block's gradients leave.
  const double gradients = 2 * TrainedBlockParameters(job) + (UsesLora(job) ? 0 : outside_blocks);
  return shard + element * (2 * block + outside_blocks) + ExactBytes(job) * gradients;
}

// The tokens of the rank that holds the most, over the clips of one pass.
double LocalRows(const JobSize& job) {
  const double groups = std::ceil(static_cast<double>(job.tokens) / job.group_size());
  const double tokens = std::ceil(groups / job.group_ranks()) * job.group_size();
  return std::min<double>(tokens, job.tokens) * job.clips();
}

// Over the local rows: one activation of the model's width, and one of the MLP's.
double ActivationBytes(const JobSize& job) {
  return LocalRows(job) * job.model.width() * job.element_bytes();
}
double HiddenBytes(const JobSize& job) {
  return LocalRows(job) * job.model.ffn_dim * job.element_bytes();
}

// Each half of a block has three norms. The CPU's are not fused, and keep an activation each.
double UnfusedNormBytes(const JobSize& job) { return job.on_cpu() ? 3 * ActivationBytes(job) : 0; }

// What a block's half after attention keeps: seven activations and the hidden layer, to which
// adapters add the GELU's output.
double SecondHalfBytes(const JobSize& job) {
  return 7 * ActivationBytes(job) + (UsesLora(job) ? 2 : 1) * HiddenBytes(job) +
         UnfusedNormBytes(job);
}

// The half before it: the normed input, Q and K before and after their norms, and V.
double FirstHalfBytes(const JobSize& job) {
  return 6 * ActivationBytes(job) + UnfusedNormBytes(job);
}

bool Recomputes(const JobSize& job) {
  return job.spec.training().recompute() != v1::RECOMPUTE_NONE;
}

double MlpBytes(const JobSize& job) {
  // Adapters make a second gradient for the hidden layer. Without them, a weight's gradient is held
  // before it is added up, and so is the weight times its gate.
  const double scratch = UsesLora(job) ? HiddenBytes(job)
                                       : (ExactBytes(job) + job.element_bytes()) *
                                             job.model.width() * job.model.ffn_dim;
  const double gradients = ActivationBytes(job) + HiddenBytes(job);
  return (Recomputes(job) ? SecondHalfBytes(job) : 0) + gradients + scratch;
}

double AroundAttentionBytes(const JobSize& job) {
  // The gradients of the input and of attention's output; Q, O, dO, K and V packed for sending.
  const int activations = job.group_ranks() > 1 ? 2 + 5 : 2;
  return (Recomputes(job) ? FirstHalfBytes(job) : -SecondHalfBytes(job)) +
         activations * ActivationBytes(job);
}

double OffloadedBytes(const JobSize& job, double memory_bytes) {
  if (job.on_cpu() || !Recomputes(job)) return 0;
  const double block_bytes = 2 * ActivationBytes(job);
  const int64_t offloaded =
      OffloadedBlocks(job.spec.training(), job.model.blocks, block_bytes, memory_bytes);
  // One block is running, and the next is on its way back.
  return block_bytes * std::min(offloaded, std::max<int64_t>(0, job.model.blocks - 2));
}

double SavedBytes(const JobSize& job, double memory_bytes) {
  const ModelShape& model = job.model;
  const double rows = LocalRows(job);
  const double text =
      static_cast<double>(job.text_tokens) * job.clips() * model.width() * job.element_bytes();
  // Even a recomputed block keeps its input, attention's output and log-sum-exps, and the text's
  // keys and values.
  double saved = 2 * ActivationBytes(job) + ExactBytes(job) * rows * model.heads + 3 * text;
  if (!Recomputes(job)) saved += FirstHalfBytes(job) + SecondHalfBytes(job);
  saved = saved * model.blocks - OffloadedBytes(job, memory_bytes);
  if (job.spec.attention() != v1::ATTENTION_DENSE) {
    const double bits = rows / job.group_size() * job.tokens * model.heads * model.blocks;
    saved += std::min(bits / 8, layout::kSelectionMemoryShare * memory_bytes);
  }

  const double gradients = ExactBytes(job) * TrainedParameters(job) / job.spec.parallel().ranks();
  // Noisy patches, the target and the error; RoPE's table; the text's embedding and its gradient.
  const double inputs =
      rows * ExactBytes(job) * (3 * model.patch_values() + model.head_dim) + 4 * text;
  // The first pass of a step makes each block's gradients only as it frees the block's activations.
  if (job.passes() > 1) return inputs + saved + gradients;
  return inputs + std::max(saved, gradients) + std::min(saved, gradients) / model.blocks;
}

}  // namespace

layout::AttentionFootprint FootprintOf(const JobSize& job) {
  const double row = static_cast<double>(job.model.head_dim) * job.element_bytes();
  // The kernels turn each group's selection into a list of 32-bit keys.
  const double lists = job.spec.attention() == v1::ATTENTION_DENSE
                           ? 0
                           : 4 * job.density() * job.tokens / job.group_size();
  if (job.group_ranks() > 1) {
    const layout::AttentionFootprint rows = layout::ExchangeFootprint(row);
    return {.bytes_per_query = rows.bytes_per_query + lists, .bytes_per_key = rows.bytes_per_key};
  }
  // dQ, dK and dV, and the exact sums of the last two.
  return {.bytes_per_query = row + lists,
          .bytes_per_key = 2 * (row + ExactBytes(job) * job.model.head_dim)};
}

MemoryEstimate EstimateMemory(const JobSize& job, double memory_bytes) {
  const layout::AttentionFootprint footprint = FootprintOf(job);
  const double rows = static_cast<double>(job.tokens) * job.clips();
  const double heads = job.model.heads;
  const double attention =
      job.spec.parallel().layout() == v1::LAYOUT_POLICY_ALL_GATHER
          ? heads * (LocalRows(job) * footprint.bytes_per_query + rows * footprint.bytes_per_key)
          : std::ceil(heads / job.group_ranks()) * rows *
                (footprint.bytes_per_query + footprint.bytes_per_key);
  return {.state_bytes = StateBytes(job),
          .saved_bytes = SavedBytes(job, memory_bytes),
          .mlp_bytes = MlpBytes(job),
          .around_attention_bytes = AroundAttentionBytes(job),
          .attention_bytes = attention};
}

double AttentionAllowance(const JobSize& job, double memory_bytes) {
  const MemoryEstimate estimate = EstimateMemory(job, memory_bytes);
  double spare = std::max(0.0, memory_bytes - estimate.total_bytes());
  // Under `auto` a trainer fills most of the room with activations, and leaves a quarter.
  if (job.spec.training().recompute() == v1::RECOMPUTE_AUTO) spare /= 4;
  // Up to the MLP's need, attention's buffers cost nothing.
  return std::max(estimate.attention_bytes, estimate.mlp_bytes - estimate.around_attention_bytes) +
         spare;
}

}  // namespace dsv::planner
