#include "attention/layout/policy.h"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <sstream>
#include <utility>

namespace dsv::layout {
namespace {

// Once the current layout has settled (see kLeastSettlingSteps), a new layout must save at least
// this fraction of attention's time, to pay for planning the new layout's transfers.
constexpr double kSettledGain = 0.03;
// A layout that saves this fraction of attention's time is accepted even if the current layout has
// not settled, and however noisy the timings are.
constexpr double kUrgentGain = 0.15;
// A new layout runs for at least this number of steps, unless it is reverted, so it can be timed.
constexpr int64_t kLeastSteps = 10;
// A layout adopted at step N has "settled" after N / 4 more steps, with that wait clamped to these
// bounds. The wait grows because sparsity changes more slowly as training goes on.
constexpr int64_t kLeastSettlingSteps = 20;
constexpr int64_t kMostSettlingSteps = 500;
// Reverting a layout has helped if (step time after) / (step time before) is below this ratio.
constexpr double kClearlyFaster = 0.98;

template <typename... Parts>
std::string Text(const Parts&... parts) {
  std::ostringstream text;
  text << std::fixed << std::setprecision(1);
  (text << ... << parts);
  return text.str();
}

// Returns the mean density of all heads, counting each dense head as `dense_value`.
double MeanDensity(const HeadLoads& heads, double dense_value) {
  double sum = 0;
  for (const BlockLoad& block : heads.blocks) {
    for (const HeadLoad& head : block) sum += head.dense ? dense_value : head.density;
  }
  return sum / heads.blocks.size() / heads.blocks.front().size();
}

// Returns the least fraction of attention's time that a new layout must save. Predictions rest on
// measured timings, so the saving must exceed the timing noise (see MeasureNoise). Early in
// training, before the noise can be measured, the saving must be at least kUrgentGain.
double GainAboveNoise(const History& history) {
  const bool too_early = std::ssize(history.steps) < kRecentSteps;
  const double noise = MeasureNoise(history.steps).value_or(too_early ? kUrgentGain : 0);
  return std::clamp(noise, kSettledGain, kUrgentGain);
}

// Returns the fraction of attention's time that a new layout must be predicted to save, or nothing
// if the current layout is too new to replace.
std::optional<double> RequiredGain(const History& history) {
  if (!history.change) return GainAboveNoise(history);
  const Change& last = *history.change;
  const int64_t age = history.step - last.step;
  if (age < kLeastSteps) return std::nullopt;
  const int64_t settling = std::clamp(last.step / 4, kLeastSettlingSteps, kMostSettlingSteps);
  const double required = age < settling ? kUrgentGain : GainAboveNoise(history);
  // After a layout is reverted, the next layout's predicted saving must exceed the reverted
  // layout's predicted saving. But if reverting did not make steps faster, the reverted layout did
  // not cause the slow steps, and may be tried again.
  const bool undoing_helped =
      !last.measured || !last.measured->before ||
      last.measured->after.step_seconds < kClearlyFaster * last.measured->before->step_seconds;
  if (!last.reverted_gain || !undoing_helped) return required;
  return std::max(required, *last.reverted_gain + kSettledGain);
}

// Returns the factor by which the last change of layout raised the step time. Returns nothing if
// the change did no measurable harm or cannot be reverted.
std::optional<double> HarmOfLastChange(const History& history,
                                       const std::vector<double>& slowdowns) {
  if (!history.previous || !history.change || history.change->reverted_gain) return std::nullopt;
  // If a rank's speed has changed since the last change of layout, the layout may not be to blame.
  if (slowdowns != history.change->slowdowns) return std::nullopt;
  return MeasuredSlowdown(history.steps, history.version);
}

std::string Explain(const Proposal& proposal, const std::vector<double>& slowdowns) {
  std::string reason =
      "predicted: " + DescribeChange(ModelCost(proposal.before), ModelCost(proposal.after));
  if (const auto slowest = std::ranges::max_element(slowdowns); *slowest > 1) {
    reason += Text("; rank ", slowest - slowdowns.begin(), " measures ", *slowest,
                   " times as slow as the fastest");
  }
  return reason;
}

}  // namespace

Policy::Policy(const AttentionShape& shape, const Costs& costs, const Links& links,
               std::vector<int> nodes)
    : shape_(shape), costs_(costs), links_(links), nodes_(std::move(nodes)) {}

CostModel Policy::Model(const HeadLoads& heads, const std::vector<double>& slowdowns) const {
  AttentionFootprint footprint = ExchangeFootprint(shape_.head_dim * shape_.element_bytes);
  // Add the memory for each query group's list of selected keys, at four bytes for each key.
  const double visible_keys = static_cast<double>(shape_.Groups().video().Pairs()) / shape_.tokens;
  footprint.bytes_per_query += 4 * MeanDensity(heads, 0) * visible_keys / shape_.group_size;

  Topology topology = {.links = links_};
  for (size_t rank = 0; rank < nodes_.size(); ++rank) {
    topology.ranks.push_back({.node = nodes_[rank], .slowdown = slowdowns[rank]});
  }
  // The memory limit is what UlyssesLayout needs, plus `spare_bytes` scaled from the largest clip
  // to the typical clip. The extra byte keeps rounding errors from ruling out UlyssesLayout itself.
  const auto tokens = static_cast<double>(shape_.all_tokens());
  const double ulysses_bytes = std::ceil(static_cast<double>(shape_.heads) / nodes_.size()) *
                               tokens * shape_.clips *
                               (footprint.bytes_per_query + footprint.bytes_per_key);
  topology.attention_memory_bytes =
      ulysses_bytes + 1 +
      shape_.spare_bytes * std::min(1.0, tokens / (shape_.max_tokens + shape_.global_tokens));
  return {{shape_, costs_, footprint, heads.band_shares}, std::move(topology)};
}

std::vector<double> Policy::Slowdowns(const HeadLoads& heads, const History& history) const {
  std::vector<double> known = history.change ? history.change->slowdowns : std::vector<double>();
  known.resize(nodes_.size(), 1);
  const ModelCost predicted(PredictLayout(Model(heads, known), heads.blocks, history.layout));
  return CorrectSlowdowns(known,
                          {.layout_version = history.version,
                           .sparse = heads.sparse,
                           .density = MeanDensity(heads, 1),
                           .rank_seconds = predicted.rank_seconds},
                          history.steps);
}

Decision Policy::Decide(const HeadLoads& heads, const History& history) const {
  Change change = {.step = history.step, .slowdowns = Slowdowns(heads, history)};
  const CostModel model = Model(heads, change.slowdowns);
  Decision decision;
  if (const std::optional<double> harm = HarmOfLastChange(history, change.slowdowns)) {
    decision.proposal = {.layout = *history.previous,
                         .before = PredictLayout(model, heads.blocks, history.layout),
                         .after = PredictLayout(model, heads.blocks, *history.previous),
                         .changes = std::vector<std::string>(history.layout.size())};
    decision.reason = Text("layout ", history.version, " is taken back: its steps measured ",
                           std::lround(100 * (*harm - 1)), "% slower");
    change.reverted_gain = history.change->predicted_gain;
  } else {
    const std::optional<double> required = RequiredGain(history);
    if (!required) return {.reason = "the last change is too recent"};
    decision.proposal = Propose(model, heads.blocks, history.layout);
    if (const double gain = decision.proposal.Gain(); gain < *required) {
      return {.reason = Text("the best layout would gain ", 100 * gain,
                             "% of attention's time, not ", std::lround(100 * *required), "%")};
    }
    decision.reason = Explain(decision.proposal, change.slowdowns);
  }
  change.predicted_gain = decision.proposal.Gain();
  decision.change = std::move(change);
  return decision;
}

}  // namespace dsv::layout
