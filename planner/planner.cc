#include "planner/planner.h"

#include <algorithm>
#include <map>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/status_macros.h"
#include "planner/measurements.h"
#include "planner/memory_model.h"
#include "planner/request_check.h"
#include "planner/search.h"
#include "planner/workload.h"

namespace dsv::planner {
namespace {

// Gains are shares of the current layout's attention time. A block keeps its layout for less:
constexpr double kBlockGain = 0.01;
// What a new layout must gain once the last has settled, and before that.
constexpr double kSettledGain = 0.03;
constexpr double kUrgentGain = 0.15;
// No layout is replaced sooner than this, so that each gets measured.
constexpr int64_t kLeastSteps = 10;
// A layout settles after a quarter of the steps before it, within these bounds: sparsity moves fast
// at first and slowly later.
constexpr int64_t kLeastSettlingSteps = 20;
constexpr int64_t kMostSettlingSteps = 500;

Decision Keep(std::string reason) { return {.reason = std::move(reason)}; }

int64_t NewestStep(const PlanRequest& request) {
  return std::max({request.training.resumed_step(), request.snapshot ? request.snapshot->step() : 0,
                   request.recent_steps.empty() ? 0 : request.recent_steps.back().step()});
}

// Absent while the current layout is too new to replace.
std::optional<double> RequiredGain(const PlanRequest& request) {
  if (!request.current.has_effect()) return kSettledGain;
  const int64_t planned = request.current.effect().step();
  const int64_t age = NewestStep(request) - planned;
  if (age < kLeastSteps) return std::nullopt;
  const int64_t settling = std::clamp(planned / 4, kLeastSettlingSteps, kMostSettlingSteps);
  return age < settling ? kUrgentGain : kSettledGain;
}

JobSize SizeOf(const PlanRequest& request) {
  JobSize job = {.spec = request.spec,
                 .model = NominalShape(request.training.model()),
                 .tokens = request.training.max_tokens()};
  job.spec.mutable_parallel()->set_ranks(static_cast<int>(request.ranks.size()));
  if (request.snapshot) job.spec.mutable_sparsity()->set_group_size(request.snapshot->group_size());
  return job;
}

// The heads as the next step runs them.
v1::SparsitySnapshot HeadsOf(const PlanRequest& request) {
  if (request.snapshot && request.snapshot->stage() == v1::STAGE_SPARSE) return *request.snapshot;
  v1::SparsitySnapshot heads;
  heads.set_stage(v1::STAGE_DENSE);
  for (int block = 0; block < request.training.model().blocks(); ++block) {
    *heads.add_blocks() = DenseBlock(request.training.model().heads());
  }
  return heads;
}

double MeanDensity(const v1::SparsitySnapshot& heads) {
  double sum = 0;
  for (const v1::BlockSparsity& block : heads.blocks()) {
    for (const v1::HeadSparsity& head : block.heads()) sum += head.dense() ? 1 : head.density();
  }
  return sum / heads.blocks_size() / heads.blocks(0).heads_size();
}

// Data-parallel groups share one layout, so it is planned for the group on the most nodes and for
// the rank with the least memory.
Topology TopologyOf(const PlanRequest& request, const JobSize& job) {
  Topology topology = {.links = request.links};
  size_t most_nodes = 0;
  for (size_t first = 0; first < request.ranks.size(); first += job.group_ranks()) {
    std::map<std::string, int> nodes;
    std::vector<Rank> ranks(job.group_ranks());
    for (size_t place = 0; place < ranks.size(); ++place) {
      const int next = static_cast<int>(nodes.size());
      ranks[place].node = nodes.emplace(request.ranks[first + place].node, next).first->second;
    }
    if (nodes.size() <= most_nodes) continue;
    most_nodes = nodes.size();
    topology.ranks = std::move(ranks);
  }
  for (const RankPlacement& placement : request.ranks) {
    if (placement.memory_bytes <= 0) continue;
    topology.attention_memory_bytes =
        std::min(topology.attention_memory_bytes, static_cast<double>(placement.memory_bytes));
  }
  topology.attention_memory_bytes = AttentionAllowance(job, topology.attention_memory_bytes);
  return topology;
}

std::vector<BlockCost> PriceLayout(const CostModel& model, const v1::SparsitySnapshot& heads,
                                   const v1::Layout& layout) {
  std::vector<BlockCost> costs;
  costs.reserve(layout.blocks_size());
  for (int block = 0; block < layout.blocks_size(); ++block) {
    costs.push_back(model.Price(heads.blocks(block), ToAssignment(layout.blocks(block))));
  }
  return costs;
}

// The cost model with each rank's slowdown corrected from the steps under the current layout.
CostModel CorrectedModel(const PlanRequest& request, const JobSize& job,
                         const v1::SparsitySnapshot& heads) {
  const Workload workload = MakeWorkload(job, request.training.calibration());
  Topology topology = TopologyOf(request, job);
  const auto slowed_by = [&](const std::vector<double>& slowdowns) {
    for (size_t i = 0; i < slowdowns.size(); ++i) topology.ranks[i].slowdown = slowdowns[i];
    return CostModel(workload, topology);
  };
  const auto& known = request.current.effect().rank_slowdowns();
  std::vector<double> slowdowns(known.begin(), known.end());
  slowdowns.resize(job.group_ranks(), 1);

  const v1::LayoutCost predicted =
      StepCost(PriceLayout(slowed_by(slowdowns), heads, request.current), 1);
  const Steps steps = ComparableSteps(request.recent_steps, request.current.version(),
                                      heads.stage(), MeanDensity(heads), job.group_ranks());
  return slowed_by(CorrectSlowdowns(
      slowdowns, {predicted.rank_seconds().begin(), predicted.rank_seconds().end()}, steps));
}

std::string DescribeChange(double seconds_before, double seconds_after, double imbalance_before,
                           double imbalance_after) {
  return absl::StrFormat("attention %.1f ms to %.1f ms, imbalance %.2f to %.2f",
                         seconds_before * 1e3, seconds_after * 1e3, imbalance_before,
                         imbalance_after);
}

// Gives each block its best layout, unless its current one is nearly as good.
v1::Layout Improve(const PlanRequest& request, const CostModel& model,
                   const v1::SparsitySnapshot& heads, int passes) {
  const std::vector<BlockCost> before = PriceLayout(model, heads, request.current);
  std::vector<BlockCost> after = before;
  v1::Layout layout;
  layout.set_version(request.current.version() + 1);
  layout.set_ranks(model.ranks());
  for (int block = 0; block < heads.blocks_size(); ++block) {
    BlockPlan best = BestLayout(model, heads.blocks(block));
    const BlockCost& old = before[block];
    if (best.cost.excess_bytes > old.excess_bytes ||
        best.cost.seconds() > old.seconds() * (1 - kBlockGain)) {
      *layout.add_blocks() = request.current.blocks(block);
      continue;
    }
    v1::BlockLayout& changed = *layout.add_blocks() = ToBlockLayout(best.items);
    changed.set_reason(absl::StrCat(best.description, ": ",
                                    DescribeChange(old.seconds(), best.cost.seconds(),
                                                   old.imbalance(), best.cost.imbalance())));
    after[block] = std::move(best.cost);
  }
  v1::LayoutEffect& effect = *layout.mutable_effect();
  effect.set_step(NewestStep(request));
  *effect.mutable_predicted_before() = StepCost(before, passes);
  *effect.mutable_predicted_after() = StepCost(after, passes);
  for (int rank = 0; rank < model.ranks(); ++rank) effect.add_rank_slowdowns(model.slowdown(rank));
  return layout;
}

std::string Explain(const v1::LayoutEffect& effect) {
  const v1::LayoutCost& before = effect.predicted_before();
  const v1::LayoutCost& after = effect.predicted_after();
  std::string reason =
      "predicted: " + DescribeChange(before.attention_seconds(), after.attention_seconds(),
                                     before.imbalance(), after.imbalance());
  const auto slowest = std::ranges::max_element(effect.rank_slowdowns());
  if (*slowest > 1) {
    absl::StrAppendFormat(&reason, "; rank %d measures %.1f times as slow as the fastest",
                          slowest - effect.rank_slowdowns().begin(), *slowest);
  }
  return reason;
}

}  // namespace

absl::StatusOr<Decision> Plan(const PlanRequest& request) {
  const v1::LayoutPolicy policy = request.spec.parallel().layout();
  if (policy == v1::LAYOUT_POLICY_ULYSSES || policy == v1::LAYOUT_POLICY_ALL_GATHER) {
    return Keep("the job pins its layout");
  }
  if (std::ssize(request.ranks) == request.spec.parallel().data_parallel()) {
    return Keep("each clip is on one rank");
  }
  DSV_RETURN_IF_ERROR(CheckRequest(request));
  const std::optional<double> required = RequiredGain(request);
  if (!required) return Keep("the last change is too recent");

  const JobSize job = SizeOf(request);
  const v1::SparsitySnapshot heads = HeadsOf(request);
  v1::Layout layout = Improve(request, CorrectedModel(request, job, heads), heads, job.passes());
  v1::LayoutEffect& effect = *layout.mutable_effect();
  const double gain = 1 - effect.predicted_after().attention_seconds() /
                              effect.predicted_before().attention_seconds();
  if (gain < *required) {
    return Keep(absl::StrFormat("the best layout would gain %.1f%% of attention's time, not %.0f%%",
                                100 * gain, 100 * *required));
  }
  std::string reason = Explain(effect);
  effect.set_reason(reason);
  return Decision{.layout = std::move(layout), .reason = std::move(reason)};
}

bool RecordMeasuredEffect(const std::vector<v1::StepMetrics>& recent_steps, v1::Layout& layout) {
  if (!layout.has_effect() || layout.effect().has_measured_after()) return false;
  const auto first =
      std::ranges::find(recent_steps, layout.version(), &v1::StepMetrics::layout_version);
  if (first == recent_steps.end()) return false;
  // Steps at another density would show the ramp's effect rather than the layout's.
  const v1::StepMetrics& newest = recent_steps.back();
  const auto measure = [&](int64_t version) {
    return MeasuredCost(
        ComparableSteps(recent_steps, version, newest.stage(), newest.density(), layout.ranks()),
        layout.ranks());
  };
  std::optional<v1::LayoutCost> after = measure(layout.version());
  if (!after) return false;
  *layout.mutable_effect()->mutable_measured_after() = *std::move(after);
  if (first != recent_steps.begin()) {
    if (std::optional<v1::LayoutCost> before = measure(std::prev(first)->layout_version())) {
      *layout.mutable_effect()->mutable_measured_before() = *std::move(before);
    }
  }
  return true;
}

}  // namespace dsv::planner
