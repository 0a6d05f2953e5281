#include "planner/live/planner.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "attention/layout/policy.h"
#include "common/system/status_macros.h"
#include "planner/live/layout_protos.h"
#include "planner/live/request_check.h"

namespace dsv::planner {
namespace {

layout::AttentionShape ShapeOf(const PlanRequest& request) {
  layout::AttentionShape shape = FromProto(request.training.attention());
  if (const std::optional<v1::SparsitySnapshot>& snapshot = request.snapshot) {
    if (snapshot->tokens() > 0) shape.tokens = snapshot->tokens();
    shape.SetMask(FromProto(snapshot->segments()));
    shape.global_tokens = snapshot->global_tokens();
    shape.group_size = snapshot->group_size();
    shape.groups_by_content = snapshot->groups_by_content();
  }
  return shape;
}

layout::HeadLoads HeadsOf(const PlanRequest& request) {
  if (request.snapshot && request.snapshot->stage() == v1::STAGE_SPARSE) {
    return FromProto(*request.snapshot);
  }
  const v1::AttentionShape& shape = request.training.attention();
  return {.blocks = std::vector(shape.blocks(), layout::DenseBlock(shape.heads()))};
}

// Returns a node number for each rank of the context-parallel group that spans the most nodes. All
// groups share one layout, so we plan it for this worst case.
std::vector<int> NodesOfWidestGroup(const PlanRequest& request) {
  std::vector<int> widest;
  size_t most_nodes = 0;
  std::vector<int> nodes(request.training.attention().ranks());
  for (size_t first = 0; first < request.hosts.size(); first += nodes.size()) {
    std::map<std::string, int> numbers;
    for (size_t rank = 0; rank < nodes.size(); ++rank) {
      nodes[rank] = numbers.emplace(request.hosts[first + rank], std::ssize(numbers)).first->second;
    }
    if (numbers.size() <= most_nodes) continue;
    most_nodes = numbers.size();
    widest = nodes;
  }
  return widest;
}

std::vector<layout::StepRecord> RecordsOf(const std::vector<v1::StepMetrics>& steps) {
  std::vector<layout::StepRecord> records;
  records.reserve(steps.size());
  for (const v1::StepMetrics& step : steps) {
    const auto& seconds = step.rank_attention_seconds();
    records.push_back({.layout_version = step.layout_version(),
                       .sparse = step.stage() == v1::STAGE_SPARSE,
                       .density = step.density(),
                       .tokens = step.tokens(),
                       .seconds = step.step_seconds(),
                       .rank_seconds = {seconds.begin(), seconds.end()}});
  }
  return records;
}

layout::Change ChangeOf(const v1::LayoutEffect& effect) {
  layout::Change change = {
      .step = effect.step(),
      .slowdowns = {effect.rank_slowdowns().begin(), effect.rank_slowdowns().end()},
      .predicted_gain = 1 - effect.predicted_after().attention_seconds() /
                                effect.predicted_before().attention_seconds()};
  if (effect.taken_back()) change.reverted_gain = effect.refuted_gain();
  if (effect.has_measured_before()) {
    change.measured = {
        layout::MeasuredCost{.step_seconds = effect.measured_before().step_seconds()},
        {.step_seconds = effect.measured_after().step_seconds()}};
  }
  return change;
}

layout::History HistoryOf(const PlanRequest& request) {
  layout::History history = {
      .step = std::max({request.training.resumed_step(),
                        request.snapshot ? request.snapshot->step() : 0,
                        request.recent_steps.empty() ? 0 : request.recent_steps.back().step()}),
      .layout = FromProto(request.current),
      .version = request.current.version(),
      .steps = RecordsOf(request.recent_steps)};
  if (request.current.has_effect()) history.change = ChangeOf(request.current.effect());
  if (request.previous) history.previous = FromProto(*request.previous);
  return history;
}

v1::Layout LayoutToPush(const PlanRequest& request, const layout::Decision& decision) {
  const layout::Change& change = *decision.change;
  const layout::Proposal& proposal = decision.proposal;
  // Start from an existing layout, so that blocks with no entry in `proposal.changes` keep their
  // `reason` text. `reverted_gain` is set when the decision is to go back to the previous layout.
  v1::Layout message = change.reverted_gain ? *request.previous : request.current;
  message.set_version(request.current.version() + 1);
  for (int block = 0; block < message.blocks_size(); ++block) {
    if (proposal.changes[block].empty()) continue;
    v1::BlockLayout& changed = *message.mutable_blocks(block) = ToProto(proposal.layout[block]);
    changed.set_reason(absl::StrCat(proposal.changes[block], ": ",
                                    DescribeChange(layout::ModelCost({proposal.before[block]}),
                                                   layout::ModelCost({proposal.after[block]}))));
  }
  const int passes = request.training.attention().passes();
  v1::LayoutEffect& effect = *message.mutable_effect() = {};
  effect.set_step(change.step);
  *effect.mutable_predicted_before() = StepCost(proposal.before, passes);
  *effect.mutable_predicted_after() = StepCost(proposal.after, passes);
  effect.mutable_rank_slowdowns()->Assign(change.slowdowns.begin(), change.slowdowns.end());
  effect.set_reason(decision.reason);
  effect.set_taken_back(change.reverted_gain.has_value());
  effect.set_refuted_gain(change.reverted_gain.value_or(0));
  return message;
}

v1::LayoutCost CostMessage(const layout::MeasuredCost& measured) {
  const std::vector<double>& seconds = measured.rank_seconds;
  const double mean = std::reduce(seconds.begin(), seconds.end()) / seconds.size();
  v1::LayoutCost cost;
  cost.mutable_rank_seconds()->Assign(seconds.begin(), seconds.end());
  cost.set_imbalance(mean > 0 ? std::ranges::max(seconds) / mean : 1);
  cost.set_step_seconds(measured.step_seconds);
  return cost;
}

}  // namespace

absl::StatusOr<Decision> Plan(const PlanRequest& request) {
  DSV_RETURN_IF_ERROR(CheckRequest(request));
  const layout::Policy policy(ShapeOf(request), FromProto(request.training.calibration()),
                              request.links, NodesOfWidestGroup(request));
  const layout::Decision decision = policy.Decide(HeadsOf(request), HistoryOf(request));
  if (!decision.change) return Decision{.reason = decision.reason};
  return Decision{LayoutToPush(request, decision), decision.reason};
}

bool RecordMeasuredEffect(const std::vector<v1::StepMetrics>& recent_steps, v1::Layout& layout) {
  if (!layout.has_effect() || layout.effect().has_measured_after()) return false;
  const std::optional<layout::MeasuredChange> measured =
      layout::MeasureChange(RecordsOf(recent_steps), layout.version(), layout.ranks());
  if (!measured) return false;
  v1::LayoutEffect& effect = *layout.mutable_effect();
  *effect.mutable_measured_after() = CostMessage(measured->after);
  if (measured->before) *effect.mutable_measured_before() = CostMessage(*measured->before);
  return true;
}

}  // namespace dsv::planner
