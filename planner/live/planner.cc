#include "planner/live/planner.h"

#include <algorithm>
#include <map>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "attention/layout/rebalance.h"
#include "common/system/status_macros.h"
#include "planner/live/layout_protos.h"
#include "planner/live/measurements.h"
#include "planner/live/request_check.h"
#include "planner/sizing/memory_model.h"
#include "planner/sizing/workload.h"

namespace dsv::planner {
namespace {

constexpr double kClearlyFaster = 0.98;

Decision Keep(std::string reason) { return {.reason = std::move(reason)}; }

int64_t NewestStep(const PlanRequest& request) {
  return std::max({request.training.resumed_step(), request.snapshot ? request.snapshot->step() : 0,
                   request.recent_steps.empty() ? 0 : request.recent_steps.back().step()});
}

std::optional<int64_t> ChangedStep(const v1::Layout& current) {
  return current.has_effect() ? std::optional(current.effect().step()) : std::nullopt;
}

JobSize SizeOf(const PlanRequest& request) {
  JobSize job = {.spec = request.spec,
                 .model = NominalShape(request.training.model()),
                 .tokens = request.training.max_tokens()};
  job.spec.mutable_parallel()->MergeFrom(request.training.mesh());
  job.spec.mutable_parallel()->set_ranks(static_cast<int>(request.ranks.size()));
  if (request.snapshot) job.spec.mutable_sparsity()->set_group_size(request.snapshot->group_size());
  return job;
}

using Loads = std::vector<layout::BlockLoad>;

v1::Stage NextStage(const PlanRequest& request) {
  const bool sparse = request.snapshot && request.snapshot->stage() == v1::STAGE_SPARSE;
  return sparse ? v1::STAGE_SPARSE : v1::STAGE_DENSE;
}

// The heads as the next step runs them.
Loads HeadsOf(const PlanRequest& request) {
  if (NextStage(request) == v1::STAGE_SPARSE) return FromProto(*request.snapshot);
  const v1::ModelSpec& model = request.training.model();
  return Loads(AttentionBlocks(model), layout::DenseBlock(model.heads()));
}

double MeanDensity(const Loads& heads) {
  double sum = 0;
  for (const layout::BlockLoad& block : heads) {
    for (const layout::HeadLoad& head : block) sum += head.dense ? 1 : head.density;
  }
  return sum / heads.size() / heads.front().size();
}

// Data-parallel groups share one layout, so it is planned for the group on the most nodes and for
// the rank with the least memory.
layout::Topology TopologyOf(const PlanRequest& request, const JobSize& job) {
  layout::Topology topology = {.links = request.links};
  size_t most_nodes = 0;
  for (size_t first = 0; first < request.ranks.size(); first += job.group_ranks()) {
    std::map<std::string, int> nodes;
    std::vector<layout::Rank> ranks(job.group_ranks());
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

// The cost model with each rank's slowdown corrected from the steps under the current layout.
layout::CostModel CorrectedModel(const PlanRequest& request, const JobSize& job,
                                 const Loads& heads) {
  layout::Workload workload = MakeWorkload(job, FromProto(request.training.calibration()));
  workload.kept_row_bytes = static_cast<double>(request.training.kept_row_bytes());
  if (NextStage(request) == v1::STAGE_SPARSE) {
    const auto& shares = request.snapshot->band_shares();
    workload.band_shares.assign(shares.begin(), shares.end());
  }
  layout::Topology topology = TopologyOf(request, job);
  const auto slowed_by = [&](const std::vector<double>& slowdowns) {
    for (size_t i = 0; i < slowdowns.size(); ++i) topology.ranks[i].slowdown = slowdowns[i];
    return layout::CostModel(workload, topology);
  };
  const auto& known = request.current.effect().rank_slowdowns();
  std::vector<double> slowdowns(known.begin(), known.end());
  slowdowns.resize(job.group_ranks(), 1);

  const v1::LayoutCost predicted =
      StepCost(PriceLayout(slowed_by(slowdowns), heads, FromProto(request.current)), 1);
  const Steps steps = ComparableSteps(request.recent_steps, request.current.version(),
                                      NextStage(request), MeanDensity(heads), job.group_ranks());
  return slowed_by(CorrectSlowdowns(
      slowdowns, {predicted.rank_seconds().begin(), predicted.rank_seconds().end()}, steps));
}

std::string DescribeChange(double seconds_before, double seconds_after, double imbalance_before,
                           double imbalance_after) {
  return absl::StrFormat("attention %.1f ms to %.1f ms, imbalance %.2f to %.2f",
                         seconds_before * 1e3, seconds_after * 1e3, imbalance_before,
                         imbalance_after);
}

v1::Layout WithReasons(const PlanRequest& request, const layout::CostModel& model,
                       const layout::Proposal& proposal, int passes) {
  v1::Layout message;
  message.set_version(request.current.version() + 1);
  message.set_ranks(model.ranks());
  for (int block = 0; block < request.current.blocks_size(); ++block) {
    if (proposal.changes[block].empty()) {
      *message.add_blocks() = request.current.blocks(block);
      continue;
    }
    const layout::BlockCost& before = proposal.before[block];
    const layout::BlockCost& after = proposal.after[block];
    v1::BlockLayout& changed = *message.add_blocks() = ToProto(proposal.layout[block]);
    changed.set_reason(absl::StrCat(
        proposal.changes[block], ": ",
        DescribeChange(before.seconds(), after.seconds(), before.imbalance(), after.imbalance())));
  }
  v1::LayoutEffect& effect = *message.mutable_effect();
  effect.set_step(NewestStep(request));
  *effect.mutable_predicted_before() = StepCost(proposal.before, passes);
  *effect.mutable_predicted_after() = StepCost(proposal.after, passes);
  for (int rank = 0; rank < model.ranks(); ++rank) effect.add_rank_slowdowns(model.slowdown(rank));
  return message;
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

// The previous layout again, if the current one has proved slower.
std::optional<Decision> TakeBack(const PlanRequest& request, const layout::CostModel& model) {
  const v1::LayoutEffect& tried = request.current.effect();
  if (!request.previous || !request.current.has_effect() || tried.taken_back()) return std::nullopt;
  // A rank that has slowed down since is no fault of the layout's.
  for (int rank = 0; rank < std::min(model.ranks(), tried.rank_slowdowns_size()); ++rank) {
    if (model.slowdown(rank) != tried.rank_slowdowns(rank)) return std::nullopt;
  }
  const std::optional<double> slowdown =
      layout::MeasuredSlowdown(TimedSteps(request.recent_steps, request.previous->version()),
                               TimedSteps(request.recent_steps, request.current.version()));
  if (!slowdown) return std::nullopt;
  const std::string reason =
      absl::StrFormat("layout %d is taken back: its steps measured %.0f%% slower",
                      request.current.version(), 100 * (*slowdown - 1));
  v1::Layout message = *request.previous;
  message.set_version(request.current.version() + 1);
  v1::LayoutEffect effect;
  effect.set_step(NewestStep(request));
  *effect.mutable_predicted_before() = tried.predicted_after();
  *effect.mutable_predicted_after() = tried.predicted_before();
  *effect.mutable_rank_slowdowns() = tried.rank_slowdowns();
  effect.set_reason(reason);
  effect.set_taken_back(true);
  effect.set_refuted_gain(1 - tried.predicted_after().attention_seconds() /
                                  tried.predicted_before().attention_seconds());
  *message.mutable_effect() = std::move(effect);
  return Decision{.layout = std::move(message), .reason = reason};
}

// If going back did not help, something else had slowed the job, and the promise stands.
double RefutedGain(const v1::LayoutEffect& effect) {
  const bool helped =
      !effect.has_measured_before() || effect.measured_after().step_seconds() <
                                           kClearlyFaster * effect.measured_before().step_seconds();
  return helped ? effect.refuted_gain() : 0;
}

}  // namespace

absl::StatusOr<Decision> Plan(const PlanRequest& request) {
  const v1::LayoutPolicy policy = request.spec.parallel().layout();
  if (policy == v1::LAYOUT_POLICY_ULYSSES || policy == v1::LAYOUT_POLICY_ALL_GATHER) {
    return Keep("the job pins its layout");
  }
  if (std::ssize(request.ranks) == MeshShape(request.spec.parallel()).data_parallel) {
    return Keep("each clip is on one rank");
  }
  DSV_RETURN_IF_ERROR(CheckRequest(request));
  const JobSize job = SizeOf(request);
  const Loads heads = HeadsOf(request);
  const layout::CostModel model = CorrectedModel(request, job, heads);
  if (std::optional<Decision> decision = TakeBack(request, model)) return *std::move(decision);
  std::optional<double> required =
      layout::RequiredGain(ChangedStep(request.current), NewestStep(request));
  if (!required) return Keep("the last change is too recent");
  required = layout::GainAfterRefutation(*required, RefutedGain(request.current.effect()));

  const layout::Proposal proposal = layout::Propose(model, heads, FromProto(request.current));
  if (proposal.Gain() < *required) {
    return Keep(absl::StrFormat("the best layout would gain %.1f%% of attention's time, not %.0f%%",
                                100 * proposal.Gain(), 100 * *required));
  }
  v1::Layout message = WithReasons(request, model, proposal, job.passes());
  std::string reason = Explain(message.effect());
  message.mutable_effect()->set_reason(reason);
  return Decision{.layout = std::move(message), .reason = std::move(reason)};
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
