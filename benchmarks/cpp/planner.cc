// Times the planning of a 42-block, 24-head model at 520,000 tokens, starting from Ulysses' layout.

#include "planner/live/planner.h"

#include <benchmark/benchmark.h>

#include <random>

#include "common/job/job_spec.h"
#include "planner/live/layout_protos.h"
#include "planner/sizing/devices.h"
#include "planner/sizing/projection.h"

namespace dsv::planner {
namespace {

PlanRequest LargeJob(int ranks) {
  PlanRequest request = {.links = DefaultLinks(v1::DEVICE_KIND_GPU)};
  v1::JobSpec spec;
  spec.mutable_model()->set_preset("dsv-30b");
  FillJobDefaults(spec);
  const v1::ModelSpec model = ResolveModel(spec.model(), /*on_gpu=*/true).value();
  const JobSize job = {.spec = spec, .model = NominalShape(model), .tokens = 520000};
  const Device& device = Devices().front();
  *request.training.mutable_attention() = ToProto(job.attention(), ranks, job.passes());
  *request.training.mutable_calibration() = ToProto(device.AttentionCosts(model.head_dim()));
  for (int rank = 0; rank < ranks; ++rank) request.hosts.push_back(std::to_string(rank / 8));
  request.current =
      InitialLayout(v1::LAYOUT_POLICY_PLANNED, {model.blocks(), model.heads(), ranks});

  v1::SparsitySnapshot& snapshot = request.snapshot.emplace();
  snapshot.set_stage(v1::STAGE_SPARSE);
  snapshot.set_group_size(job.group_size());
  snapshot.set_groups_by_content(true);
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): runs must be comparable.
  for (int block = 0; block < model.blocks(); ++block) {
    std::vector<double> heads(model.heads());
    for (double& sparsity : heads) sparsity = std::uniform_real_distribution(0.7, 0.99)(random);
    v1::BlockSparsity& message = *snapshot.add_blocks();
    for (const layout::HeadLoad& load : HeadsFromSparsities(job, heads, device)) {
      v1::HeadSparsity& head = *message.add_heads();
      head.set_density(load.density);
      head.mutable_key_unions()->Assign(load.key_unions.begin(), load.key_unions.end());
    }
  }
  return request;
}

void PlanForGpus(benchmark::State& state) {
  const PlanRequest request = LargeJob(static_cast<int>(state.range(0)));
  while (state.KeepRunning()) {
    if (!Plan(request).value().layout) state.SkipWithError("no layout was planned");
  }
}
BENCHMARK(PlanForGpus)->Arg(8)->Arg(128)->Arg(1024)->Unit(benchmark::kMillisecond);

}  // namespace
}  // namespace dsv::planner

BENCHMARK_MAIN();
