#include "planner/sizing/job_fit.h"

#include <cstdint>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "models/model_use.h"
#include "planner/sizing/memory_model.h"

namespace dsv::planner {
namespace {

constexpr int kMostRanks = 4096;
constexpr int kLargestNode = 8;
constexpr int kLoraRank = 32;

bool Fits(const JobSize& job, double memory_bytes) {
  return EstimateMemory(job, memory_bytes).total_bytes() <= UsableBytes(job, memory_bytes);
}

// Returns the smallest valid number of ranks, between the job's `parallel.ranks` and kMostRanks, at
// which the job fits in memory. Returns 0 if there is no such number.
int FewestRanks(JobSize job, double memory_bytes) {
  v1::ParallelSpec& parallel = *job.spec.mutable_parallel();
  const auto step = static_cast<int>(job.mesh().rank_multiple);
  while (parallel.ranks() <= kMostRanks && !Fits(job, memory_bytes)) {
    parallel.set_ranks(parallel.ranks() + step);
  }
  return parallel.ranks() <= kMostRanks ? parallel.ranks() : 0;
}

// Returns the smallest valid `tensor_parallel` at which the job fits in memory, or 0 if none.
int FittingTensorParallel(JobSize job, double memory_bytes) {
  const MeshShape mesh = job.mesh();
  for (int ranks = 1; ranks <= kLargestNode; ++ranks) {
    job.spec.mutable_parallel()->set_tensor_parallel(ranks);
    if (mesh.context_ranks() % ranks == 0 && mesh.weight_shards % ranks == 0 &&
        CheckJobForModel(job.spec, job.model).ok() && Fits(job, memory_bytes)) {
      return ranks;
    }
  }
  return 0;
}

// Returns the largest token count below `job.tokens` at which the job fits in memory, or 0 if none.
int64_t MostTokens(JobSize job, double memory_bytes) {
  int64_t fits = 0;
  for (int64_t too_many = job.tokens; too_many - fits > 1;) {
    job.tokens = (fits + too_many) / 2;
    (Fits(job, memory_bytes) ? fits : too_many) = job.tokens;
  }
  return fits;
}

std::vector<std::string> ChangesThatFit(const JobSize& job, double memory_bytes) {
  std::vector<std::string> changes;
  const auto offer = [&](const std::string& advice, const auto& change) {
    JobSize changed = job;
    change(changed.spec);
    if (Fits(changed, memory_bytes)) changes.push_back(advice);
  };
  offer("training.recompute: auto",
        [](v1::JobSpec& spec) { spec.mutable_training()->set_recompute(v1::RECOMPUTE_AUTO); });
  offer("leaving out training.offload_blocks",
        [](v1::JobSpec& spec) { spec.mutable_training()->clear_offload_blocks(); });
  offer("leaving out training.stream_blocks",
        [](v1::JobSpec& spec) { spec.mutable_training()->clear_stream_blocks(); });
  offer("leaving out training.memory_limit_gib",
        [](v1::JobSpec& spec) { spec.mutable_training()->clear_memory_limit_gib(); });
  offer("training.ema_decay: 0",
        [](v1::JobSpec& spec) { spec.mutable_training()->set_ema_decay(0); });
  if (job.spec.lora().rank() > 0) {
    offer("training.frozen_weights: fp8, which changes results",
          [](v1::JobSpec& spec) { spec.mutable_training()->set_frozen_weights("fp8"); });
  }
  if (job.spec.model().has_experts()) {
    offer("a job for each of model.experts",
          [](v1::JobSpec& spec) { spec.mutable_model()->set_experts("high"); });
  }
  offer("training.micro_batch_size: 1",
        [](v1::JobSpec& spec) { spec.mutable_training()->set_micro_batch_size(1); });
  offer("parallel.data_parallel: 1",
        [](v1::JobSpec& spec) { spec.mutable_parallel()->set_data_parallel(1); });
  offer("leaving out parallel.weight_shards",
        [](v1::JobSpec& spec) { spec.mutable_parallel()->clear_weight_shards(); });
  offer("leaving out parallel.accumulate_blocks",
        [](v1::JobSpec& spec) { spec.mutable_parallel()->clear_accumulate_blocks(); });
  if (const int ranks = FittingTensorParallel(job, memory_bytes); ranks > 0) {
    changes.push_back(absl::StrCat("parallel.tensor_parallel: ", ranks));
  }
  offer("parallel.layout: planned",
        [](v1::JobSpec& spec) { spec.mutable_parallel()->set_layout(v1::LAYOUT_POLICY_PLANNED); });
  if (const int ranks = FewestRanks(job, memory_bytes); ranks > 0) {
    changes.push_back(absl::StrCat("parallel.ranks: ", ranks));
  }
  if (!job.spec.model().pretrained().empty()) {
    offer(absl::StrCat("lora.rank: ", kLoraRank),
          [](v1::JobSpec& spec) { spec.mutable_lora()->set_rank(kLoraRank); });
  }
  if (const int64_t tokens = MostTokens(job, memory_bytes); tokens > 0) {
    changes.push_back(absl::StrCat("clips of at most ", tokens, " tokens"));
  }
  return changes;
}

}  // namespace

absl::Status CheckJobFits(const JobSize& job, double memory_bytes) {
  if (memory_bytes <= 0 || Fits(job, memory_bytes)) return absl::OkStatus();
  const MemoryEstimate needed = EstimateMemory(job, memory_bytes);
  const std::vector<std::string> changes = ChangesThatFit(job, memory_bytes);
  return absl::FailedPreconditionError(absl::StrFormat(
      "with parallel.ranks: %d and clips of %d tokens, a rank needs about %.1f GiB (%.1f of them "
      "for weights and optimiser state) but has %.1f GiB%s; %s",
      job.spec.parallel().ranks(), job.tokens, needed.total_bytes() / kGiB,
      needed.state_bytes / kGiB, UsableBytes(job, memory_bytes) / kGiB,
      NcclBytes(job) > 0 ? absl::StrFormat(" after %.1f for NCCL", NcclBytes(job) / kGiB) : "",
      changes.empty() ? "it needs a smaller model, or both more ranks and smaller clips"
                      : "any one of these would fit: " + absl::StrJoin(changes, "; ")));
}

absl::Status CheckHostFits(const JobSize& job, double memory_bytes, const MemoryPlan& plan,
                           int ranks, double host_bytes) {
  const double needed = ranks * EstimateMemory(job, memory_bytes, plan).host_bytes;
  if (host_bytes <= 0 || needed <= host_bytes) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrFormat(
      "to fit its GPUs the job needs %.1f GiB of one host's memory, which has %.1f; use smaller "
      "clips, more hosts%s%s",
      needed / kGiB, host_bytes / kGiB,
      plan.streamed_blocks > 0 ? ", training.frozen_weights: fp8" : "",
      HeldExperts(job.spec) > 1 ? ", or one of the two experts" : ""));
}

std::string DescribeMemorySavings(const JobSize& job, double memory_bytes, const MemoryPlan& plan) {
  std::vector<std::string> parts;
  if (plan.offloaded_blocks > 0) {
    parts.push_back(absl::StrCat("the saved activations of ", plan.offloaded_blocks, " blocks"));
  }
  if (plan.streamed_blocks > 0) {
    parts.push_back(absl::StrCat("the frozen weights of ", plan.streamed_blocks, " blocks"));
  }
  if (parts.empty() || job.on_cpu()) return "";
  const bool advise = plan.streamed_blocks > 0 && job.spec.training().frozen_weights() != "fp8";
  return absl::StrFormat(
      "To fit %.1f GiB, %s are kept in %.1f GiB of host memory; results are the same%s",
      UsableBytes(job, memory_bytes) / kGiB, absl::StrJoin(parts, " and "),
      EstimateMemory(job, memory_bytes, plan).host_bytes / kGiB,
      advise ? ". training.frozen_weights: fp8 would halve the weights, but changes results" : "");
}

}  // namespace dsv::planner
