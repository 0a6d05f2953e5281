#include "worker/engine/rank_memory.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <utility>

#include "attention/sparsity/device.h"
#include "common/system/machine.h"
#include "planner/sizing/job_fit.h"
#include "worker/engine/device.h"
#include "worker/io/errors.h"

namespace dsv::trainer {
namespace {

constexpr double kMiB = 1 << 20;
// The bytes that a rank on the CPU budgets for activations. The budget is small because other
// processes share the machine's memory.
constexpr double kCpuAllowance = 2 * planner::kGiB;
// The assumed ratio of reserved GPU memory to tensor bytes. Fragmentation makes it exceed 1.
constexpr double kFragmentation = 1.15;

// Returns the bytes to plan for: the GPU's total memory or, on the CPU, the size of the weights and
// training state plus kCpuAllowance.
double MeasureAllowance(const Mesh& mesh, planner::JobSize& job) {
  const double memory_bytes = MeasureDevice(mesh, job);
  if (!mesh.device.is_cpu()) return memory_bytes;
  return planner::EstimateMemory(job, memory_bytes).state_bytes + kCpuAllowance;
}

int Agree(int64_t own, attention::Reduction reduction, const Mesh& mesh) {
  const at::Tensor value = at::tensor({own});
  mesh.job.AllReduce(value, reduction).Wait();
  return value.item<int>();
}

}  // namespace

int AgreeOnWeightShards(planner::JobSize job, const Mesh& mesh) {
  const double memory_bytes = MeasureAllowance(mesh, job);
  return Agree(planner::ChooseWeightShards(job, memory_bytes, mesh.RanksPerNode()),
               attention::Reduction::kMax, mesh);
}

double MeasureDevice(const Mesh& mesh, planner::JobSize& job) {
  const c10::Device device = mesh.device;
  job.spec.mutable_scheduling()->set_device(device.is_cpu() ? v1::DEVICE_KIND_CPU
                                                            : v1::DEVICE_KIND_GPU);
  if (device.is_cpu()) return InspectMachine().memory_bytes;
  const double total = *sparsity::DeviceMemoryBytes(device);
  const double estimated_nccl = planner::NcclBytes(job);
  // If Mesh::Divide has not run, NCCL's buffers do not exist yet, so subtract their estimated size.
  double usable = static_cast<double>(FreeBytes(device)) / mesh.ranks_on_device -
                  (mesh.nccl_bytes ? 0 : estimated_nccl);
  v1::TrainingSpec& training = *job.spec.mutable_training();
  if (training.has_memory_limit_gib()) {
    usable = std::min(usable, training.memory_limit_gib() * planner::kGiB - planner::kContextBytes -
                                  mesh.nccl_bytes.value_or(estimated_nccl));
  }
  training.set_memory_limit_gib((usable + planner::kContextBytes + estimated_nccl) / planner::kGiB);
  return total;
}

RankMemory::RankMemory(planner::JobSize job, const Mesh& mesh) : job_(std::move(job)) {
  const c10::Device device = mesh.device;
  const bool limited = job_.spec.training().has_memory_limit_gib();
  memory_bytes_ = MeasureAllowance(mesh, job_);
  const double spare_bytes = planner::AttentionAllowance(job_, memory_bytes_) -
                             planner::EstimateMemory(job_, memory_bytes_).attention_bytes;
  layout_spare_bytes_ = kMiB * Agree(static_cast<int64_t>(std::max(0.0, spare_bytes) / kMiB),
                                     attention::Reduction::kMin, mesh);
  job_.spec.mutable_parallel()->set_accumulate_blocks(
      Agree(planner::PlanMemory(job_, memory_bytes_).accumulated_blocks, attention::Reduction::kMin,
            mesh));
  plan_ = planner::PlanMemory(job_, memory_bytes_);
  job_.spec.mutable_training()->set_stream_blocks(static_cast<int>(plan_.streamed_blocks));
  if (device.is_cpu()) return;

  if (limited || mesh.ranks_on_device > 1 || plan_.streamed_blocks > 0) {
    LimitMemory(device, planner::UsableBytes(job_, memory_bytes_));
  }
  const auto on_host =
      static_cast<int>(std::ranges::count(mesh.nodes, mesh.nodes[mesh.job.rank()]));
  const absl::Status fits =
      planner::CheckHostFits(job_, memory_bytes_, plan_, on_host, InspectMachine().memory_bytes);
  if (!fits.ok()) throw JobError(std::string(fits.message()));
}

planner::MemoryPlan RankMemory::PlanFor(int64_t tokens) const {
  if (tokens == job_.tokens) return plan_;
  planner::JobSize pass = job_;
  pass.tokens = tokens;
  return planner::PlanMemory(pass, memory_bytes_);
}

std::string RankMemory::MemorySavings() const {
  return planner::DescribeMemorySavings(job_, memory_bytes_, plan_);
}

int64_t RankMemory::PredictedPeakBytes() const {
  if (job_.on_cpu()) return 0;
  return static_cast<int64_t>(planner::EstimateMemory(job_, memory_bytes_, plan_).total_bytes());
}

double RankMemory::SpareBytes() const {
  if (job_.on_cpu()) return 0;
  return planner::UsableBytes(job_, memory_bytes_) - kFragmentation * PredictedPeakBytes();
}

}  // namespace dsv::trainer
