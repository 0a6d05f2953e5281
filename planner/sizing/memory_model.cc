#include "planner/sizing/memory_model.h"

#include <algorithm>
#include <cmath>

#include "attention/layout/defaults.h"

namespace dsv::planner {
namespace {

// MemorySavings bring a job down to this share of its memory. The rest is for the allocator's
// fragments and libraries' workspaces.
constexpr double kFittedShare = 0.85;
// Activations that could be recomputed take at most this share of what the training state leaves.
constexpr double kKeptShare = 0.75;
// Replicas of the weights, and gradients that accumulate, may each take this share of the memory
// ahead of activations.
constexpr double kCheapShare = 1.0 / 8;
// An FP8 weight, and its part of a scale.
constexpr double kFp8Bytes = 1 + 2.0 / kFp8WeightsPerScale;

// Master weights, gradients and sums are fp32, or fp64 in an fp64 job.
double ExactBytes(const JobSize& job) { return std::max(4, job.element_bytes()); }

// The least count from `least` to `most` that is enough, or else `most`.
int64_t Fewest(int64_t least, int64_t most, const auto& enough) {
  // The first streamed block saves less than the room that it needs to arrive in.
  if (enough(least)) return least;
  while (least < most) {
    const int64_t middle = (least + most) / 2;
    if (enough(middle)) {
      most = middle;
    } else {
      least = middle + 1;
    }
  }
  return most;
}

class Accounts {
 public:
  Accounts(const JobSize& job, double memory_bytes)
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

  MemoryEstimate Estimate(const MemoryPlan& plan) const {
    const bool recomputes = plan.kept_blocks == 0;
    // A trained weight's gradient is held before it is added up. A weight with an adapter has a
    // merged copy, and that times its gate.
    const double weights = (lora_ ? 2 * job_.element_bytes() : ExactBytes(job_)) * model_.width() *
                           model_.ffn_dim / split_;
    const bool in_fp8 = job_.spec.training().precision() == v1::PRECISION_FP8;
    const double scratch = weights + (in_fp8 ? Hidden() / 2 : 0);
    // The gradients of the input and of attention's output; Q, O, dO, K and V packed for sending.
    const int around = job_.group_ranks() > 1 ? 2 + 5 : 2;
    return {.state_bytes = StateBytes(plan),
            .saved_bytes = SavedBytes(plan),
            .mlp_bytes =
                (recomputes ? SecondHalf() : 0) + Activation() + Gathered() + Hidden() + scratch,
            .around_attention_bytes =
                (recomputes ? FirstHalf() : -SecondHalf()) + around * Activation(),
            .attention_bytes = AttentionBytes(FootprintOf(job_)),
            .host_bytes = HeldExperts(job_.spec) * plan.streamed_blocks * FrozenBlock() +
                          2 * Activation() * Offloaded(plan) + Selections() - SelectionsOnDevice()};
  }

  double SamplingBytes(int64_t streamed_blocks) const {
    const int experts = job_.spec.model().has_experts() ? 2 : 1;
    // The noise, the solver's history and the flows; RoPE's table, and the same in fp64.
    const double videos =
        rows_ * ExactBytes(job_) * (8 * model_.patch_values() + 5 * model_.head_dim);
    return experts * (FrozenBytes(streamed_blocks) + job_.element_bytes() * Adapters()) +
           FrozenInUse(streamed_blocks) + videos + UnfusedNorms() +
           std::max(8 * Activation(), 5 * Activation() + 2 * Hidden());
  }

  // Q, O, K and V of the heads that a rank computes. A planned layout is given room for some more.
  double FetchedRowBytes(bool with_room) const {
    const double row = static_cast<double>(model_.head_dim) * job_.element_bytes();
    const double even = AttentionBytes({.bytes_per_query = 2 * row, .bytes_per_key = 2 * row});
    if (!with_room || job_.spec.parallel().layout() != v1::LAYOUT_POLICY_PLANNED) return even;
    const double heads = std::ceil(static_cast<double>(model_.heads) / job_.group_ranks());
    return even * (1.25 * heads + 1.5) / heads;
  }

  // What long clips send to the host even where there is no need, since it costs nothing: so many
  // blocks' activations stay on the device, and at most so many leave.
  int64_t UsualOffload() const {
    if (job_.on_cpu() || rows_ == 0) return 0;
    const double an_eighth = std::floor(UsableBytes(job_, memory_bytes_) / 8 / (2 * Activation()));
    return static_cast<int64_t>(std::clamp(model_.blocks - an_eighth, 0.0, an_eighth));
  }

 private:
  // Over the rank's rows: one activation of the model's width, and one of the MLP's.
  double Activation() const { return rows_ * model_.width() * job_.element_bytes(); }
  double Hidden() const { return rows_ * model_.ffn_dim * job_.element_bytes(); }
  double Text() const {
    return static_cast<double>(job_.text_tokens) * job_.clips() * model_.width() *
           job_.element_bytes();
  }
  // Each half of a block has three norms. The CPU's are not fused, and keep an activation each.
  double UnfusedNorms() const { return job_.on_cpu() ? 3 * Activation() : 0; }
  // One over the rows of all its tensor-parallel group, if it has one. It stands in for the rank's
  // own as a split layer's input, and each attention's output is kept once more, by channels.
  double Gathered() const { return split_ > 1 ? split_ * Activation() : 0; }
  double FirstHalf() const {
    return (profile_.before_attention + split_ - 1) * Activation() + UnfusedNorms();
  }
  double SecondHalf() const {
    const double split = split_ > 1 ? (profile_.tensor_exchanges - 1) * split_ : 0;
    return (profile_.after_attention + split) * Activation() + Hidden() + 3 * Text() +
           UnfusedNorms();
  }

  double Adapters() const { return lora_ ? model_.blocks * trained_per_block_ : 0; }
  // What the rank uses of a block's. Half of each adapter is split, and they are counted whole.
  double TrainedInBlock() const { return trained_per_block_ / (lora_ ? 1 : split_); }
  double Trained() const { return lora_ ? Adapters() : CountParameters(model_); }
  bool Fp8() const { return job_.spec.training().frozen_weights() == "fp8"; }

  // The rank's share of one frozen block, and of all that a frozen model leaves on the device.
  double FrozenBlock() const {
    return (Fp8() ? kFp8Bytes : job_.element_bytes()) * profile_.block_parameters / shards_;
  }
  double FrozenBytes(int64_t streamed_blocks) const {
    return OutsideBlocks() / shards_ + (model_.blocks - streamed_blocks) * FrozenBlock();
  }
  double OutsideBlocks() const {
    return static_cast<double>(job_.element_bytes()) * profile_.other_parameters +
           (ExactBytes(job_) - job_.element_bytes()) * profile_.precise_parameters;
  }
  // The running block's weights as they are used, and the next one's on their way.
  double FrozenInUse(int64_t streamed_blocks) const {
    const double widened = Fp8() ? job_.element_bytes() * profile_.block_parameters / shards_ : 0;
    return widened + (streamed_blocks > 0 ? (Fp8() ? 1 : 2) * FrozenBlock() : 0);
  }

  double StateBytes(const MemoryPlan& plan) const {
    const int64_t streamed_blocks = plan.streamed_blocks;
    const int trained_experts = TrainedExperts(job_.spec.model());
    const int frozen_experts = HeldExperts(job_.spec) - (lora_ ? 0 : trained_experts);
    const int copies = job_.spec.training().ema_decay() > 0 ? 4 : 3;
    const double shard = trained_experts * copies * ExactBytes(job_) * Trained() / shards_ +
                         frozen_experts * FrozenBytes(streamed_blocks) +
                         FrozenInUse(streamed_blocks);
    const double element = job_.element_bytes();
    if (shards_ == 1) {
      const double cast = trained_per_block_ +
                          (lora_ ? 0 : profile_.other_parameters - profile_.precise_parameters);
      return shard + (element < ExactBytes(job_) ? element * cast : 0);
    }
    const double outside =
        OutsideBlocks() + (lora_ ? 0 : ExactBytes(job_) * profile_.other_parameters);
    if (shards_ == split_ && !lora_) {
      return shard + outside + (element < ExactBytes(job_) ? element * TrainedInBlock() : 0);
    }
    // The next block's weights arrive while the last block's gradients leave.
    const double gathered = shards_ > split_ ? 2 * profile_.block_parameters / split_ : 0;
    const int64_t gradients =
        std::min(2 + plan.accumulated_blocks, std::max<int64_t>(2, model_.blocks));
    return shard + outside + element * gathered + ExactBytes(job_) * gradients * TrainedInBlock();
  }

  int64_t Offloaded(const MemoryPlan& plan) const {
    return job_.on_cpu() ? 0 : std::min(plan.offloaded_blocks, model_.blocks - plan.kept_blocks);
  }

  // A bit for each head, query group and key.
  double Selections() const {
    if (job_.spec.attention() == v1::ATTENTION_DENSE) return 0;
    return rows_ / job_.group_size() * job_.tokens * model_.heads * model_.blocks / 8;
  }
  double SelectionsOnDevice() const {
    return std::min(Selections(), layout::kSelectionMemoryShare * memory_bytes_);
  }

  double SavedBytes(const MemoryPlan& plan) const {
    // Even a recomputed block keeps its input, and attention's output and log-sum-exps. Of those
    // that leave, one is running and the next is on its way back.
    const int64_t staying =
        std::max(model_.blocks - Offloaded(plan), std::min<int64_t>(2, model_.blocks));
    const double saved =
        staying * 2 * Activation() + model_.blocks * ExactBytes(job_) * rows_ * model_.heads +
        plan.kept_blocks * (FirstHalf() + SecondHalf()) +
        static_cast<double>(model_.blocks) * plan.kept_row_bytes + SelectionsOnDevice();
    const double gradients = ExactBytes(job_) * Trained() / shards_;
    // Noisy patches, the target and the error; RoPE's table; the text's embedding and its gradient.
    const double inputs =
        rows_ * ExactBytes(job_) * (3 * model_.patch_values() + model_.head_dim) + 4 * Text();
    // The first pass of a step makes each block's gradients only as it frees its activations.
    if (job_.passes() > 1) return inputs + saved + gradients;
    return inputs + std::max(saved, gradients) + std::min(saved, gradients) / model_.blocks;
  }

  double AttentionBytes(const layout::AttentionFootprint& footprint) const {
    const double all_rows =
        static_cast<double>(job_.tokens + profile_.global_tokens) * job_.clips();
    const double heads = model_.heads;
    if (job_.spec.parallel().layout() == v1::LAYOUT_POLICY_ALL_GATHER) {
      return heads * (rows_ * footprint.bytes_per_query + all_rows * footprint.bytes_per_key);
    }
    return std::ceil(heads / job_.group_ranks()) * all_rows *
           (footprint.bytes_per_query + footprint.bytes_per_key);
  }

  const JobSize& job_;
  const ModelShape& model_;
  ModelProfile profile_;
  double memory_bytes_;
  bool lora_;
  double shards_;  // Of one copy of the weights.
  double split_;   // The ranks of a tensor-parallel group.
  double trained_per_block_;
  double rows_ = 0;  // The tokens of the rank that holds the most, over the clips of one pass.
};

// The plan with no block kept that need not be.
MemoryPlan LeastPlan(const JobSize& job, double memory_bytes, const Accounts& accounts) {
  const v1::TrainingSpec& spec = job.spec.training();
  const int64_t blocks = job.model.blocks;
  MemoryPlan plan{
      .kept_blocks = spec.recompute() == v1::RECOMPUTE_NONE ? blocks : 0,
      .offloaded_blocks =
          spec.has_offload_blocks() ? spec.offload_blocks() : accounts.UsualOffload(),
      .streamed_blocks = std::min<int64_t>(spec.stream_blocks(), blocks),
      .accumulated_blocks = std::min<int64_t>(job.spec.parallel().accumulate_blocks(), blocks)};
  plan.offloaded_blocks = std::min(plan.offloaded_blocks, blocks - plan.kept_blocks);
  if (job.on_cpu() || memory_bytes <= 0) return plan;

  const auto raise = [&](int64_t MemoryPlan::* count, int64_t most) {
    plan.*count = Fewest(plan.*count, most, [&](int64_t value) {
      MemoryPlan tried = plan;
      tried.*count = value;
      return accounts.Estimate(tried).total_bytes() <=
             kFittedShare * UsableBytes(job, memory_bytes);
    });
  };
  // Activations first: they cross to the device once in a pass, and weights twice.
  if (!spec.has_offload_blocks()) raise(&MemoryPlan::offloaded_blocks, blocks - plan.kept_blocks);
  if (!spec.has_stream_blocks() && job.spec.lora().rank() > 0) {
    raise(&MemoryPlan::streamed_blocks, blocks);
  }
  return plan;
}

}  // namespace

double UsableBytes(const JobSize& job, double memory_bytes) {
  const v1::TrainingSpec& spec = job.spec.training();
  if (job.on_cpu() || !spec.has_memory_limit_gib()) return memory_bytes;
  return std::clamp(spec.memory_limit_gib() * (1 << 30) - kContextBytes, 0.0, memory_bytes);
}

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

MemoryPlan PlanMemory(const JobSize& job, double memory_bytes) {
  const Accounts accounts(job, memory_bytes);
  const double usable = UsableBytes(job, memory_bytes);
  MemoryPlan plan = LeastPlan(job, memory_bytes, accounts);
  const MemoryEstimate least = accounts.Estimate(plan);
  const double room =
      std::min(std::lerp(least.state_bytes, usable, kKeptShare), kFittedShare * usable);
  const auto fill = [&](MemoryPlan filled, int64_t MemoryPlan::* count, double bytes) {
    const int64_t too_many = Fewest(filled.*count + 1, job.model.blocks + 1, [&](int64_t value) {
      filled.*count = value;
      return accounts.Estimate(filled).total_bytes() > bytes;
    });
    filled.*count = too_many - 1;
    return filled;
  };

  // Kept rows save a third of attention's traffic.
  if (const double spare = (room - least.total_bytes()) / job.model.blocks;
      job.group_ranks() > 1 && spare >= accounts.FetchedRowBytes(/*with_room=*/false)) {
    plan.kept_row_bytes = static_cast<int64_t>(std::min(spare, accounts.FetchedRowBytes(true)));
  }
  const bool accumulates = !job.spec.parallel().has_accumulate_blocks() && job.passes() > 1 &&
                           job.mesh().weight_shards > 1;
  if (accumulates) {
    plan = fill(plan, &MemoryPlan::accumulated_blocks,
                std::min(room, accounts.Estimate(plan).total_bytes() + kCheapShare * usable));
  }
  if (const v1::TrainingSpec& spec = job.spec.training(); spec.recompute() == v1::RECOMPUTE_AUTO) {
    // With room to keep activations, nothing needs to leave.
    MemoryPlan keeping = plan;
    if (!spec.has_offload_blocks()) keeping.offloaded_blocks = 0;
    keeping = fill(keeping, &MemoryPlan::kept_blocks, room);
    if (keeping.kept_blocks > 0) plan = keeping;
  }
  return accumulates ? fill(plan, &MemoryPlan::accumulated_blocks, room) : plan;
}

int ChooseWeightShards(const JobSize& job, double memory_bytes, int ranks_per_node) {
  const MeshShape mesh = job.mesh();
  if (job.spec.parallel().has_weight_shards()) return mesh.weight_shards;
  const double usable = UsableBytes(job, memory_bytes);
  const MemoryEstimate least = EstimateMemory(job, memory_bytes);
  JobSize replicated = job;
  for (int shards = mesh.tensor_parallel; shards < mesh.ranks; shards += mesh.tensor_parallel) {
    const bool own_copy = shards == mesh.context_ranks() && ranks_per_node % shards == 0;
    if (mesh.ranks % shards != 0 || (!own_copy && shards % ranks_per_node != 0)) continue;
    replicated.spec.mutable_parallel()->set_weight_shards(shards);
    const MemoryEstimate needed = EstimateMemory(replicated, memory_bytes);
    const double most = std::min(least.total_bytes() + kCheapShare * usable, kFittedShare * usable);
    if (needed.total_bytes() <= most && needed.host_bytes <= least.host_bytes) return shards;
  }
  return mesh.ranks;
}

MemoryEstimate EstimateMemory(const JobSize& job, double memory_bytes, const MemoryPlan& plan) {
  return Accounts(job, memory_bytes).Estimate(plan);
}

MemoryEstimate EstimateMemory(const JobSize& job, double memory_bytes) {
  const Accounts accounts(job, memory_bytes);
  return accounts.Estimate(LeastPlan(job, memory_bytes, accounts));
}

SamplingPlan PlanSampling(const JobSize& job, double memory_bytes) {
  const Accounts accounts(job, memory_bytes);
  const int64_t streamed = Fewest(0, job.on_cpu() ? 0 : job.model.blocks, [&](int64_t blocks) {
    return accounts.SamplingBytes(blocks) <= kFittedShare * UsableBytes(job, memory_bytes);
  });
  return {streamed, accounts.SamplingBytes(streamed)};
}

double AttentionAllowance(const JobSize& job, double memory_bytes) {
  const MemoryEstimate estimate = EstimateMemory(job, memory_bytes);
  double spare = std::max(0.0, UsableBytes(job, memory_bytes) - estimate.total_bytes());
  // Under `auto` a trainer fills most of the room with activations, and it may with gradients.
  const bool may_accumulate = job.passes() > 1 && !job.spec.parallel().has_accumulate_blocks();
  if (job.spec.training().recompute() == v1::RECOMPUTE_AUTO || may_accumulate) {
    spare *= 1 - kKeptShare;
  } else {
    spare -= static_cast<double>(job.model.blocks) * PlanMemory(job, memory_bytes).kept_row_bytes;
  }
  // Up to the MLP's need, attention's buffers cost nothing.
  return std::max(estimate.attention_bytes, estimate.mlp_bytes - estimate.around_attention_bytes) +
         spare;
}

}  // namespace dsv::planner
