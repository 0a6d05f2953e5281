#include "attention/layout/policy.h"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <sstream>
#include <utility>

namespace dsv::layout {
namespace {

// A new layout must save at least this share of attention's time once the current one has settled
// (see kLeastSettlingSteps). That repays the change itself, which makes the ranks plan their
// transfers again.
constexpr double kSettledGain = 0.03;
// A saving of this share is enough even before the layout has settled, and however noisy the times
// are.
constexpr double kUrgentGain = 0.15;
// Every layout runs for at least this number of steps, so that its effect can be measured.
constexpr int64_t kLeastSteps = 10;
// Sparsity changes quickly early in a run and slowly later. So a layout has settled when it has run
// for a quarter of the steps that came before it, within these bounds.
constexpr int64_t kLeastSettlingSteps = 20;
constexpr int64_t kMostSettlingSteps = 500;
// Undoing a change has helped if steps now take less than this share of their time before.
constexpr double kClearlyFaster = 0.98;

template <typename... Parts>
std::string Text(const Parts&... parts) {
  std::ostringstream text;
  text << std::fixed << std::setprecision(1);
  (text << ... << parts);
  return text.str();
}

// Returns the mean density of all heads, with `dense_value` for those that run dense.
double MeanDensity(const HeadLoads& heads, double dense_value) {
  double sum = 0;
  for (const BlockLoad& block : heads.blocks) {
    for (const HeadLoad& head : block) sum += head.dense ? dense_value : head.density;
  }
  return sum / heads.blocks.size() / heads.blocks.front().size();
}

// A prediction rests on timings of the kernels, the links and the ranks, which a busy machine
// disturbs as much as it does the steps. So a gain must exceed the steps' noise, and only a large
// one counts until the run has had time to show that noise.
double GainAboveNoise(const History& history) {
  const bool too_early = std::ssize(history.steps) < kRecentSteps;
  const double noise = MeasureNoise(history.steps).value_or(too_early ? kUrgentGain : 0);
  return std::clamp(noise, kSettledGain, kUrgentGain);
}

// Returns the gain that a new layout must promise, or nothing while the current one is too new to
// replace.
std::optional<double> RequiredGain(const History& history) {
  if (!history.change) return GainAboveNoise(history);
  const Change& last = *history.change;
  const int64_t age = history.step - last.step;
  if (age < kLeastSteps) return std::nullopt;
  const int64_t settling = std::clamp(last.step / 4, kLeastSettlingSteps, kMostSettlingSteps);
  const double required = age < settling ? kUrgentGain : GainAboveNoise(history);
  // After a layout has been undone, the next must promise a larger gain than the undone one did.
  // But if undoing it did not help, something else had slowed the run, so that layout may be tried
  // again.
  const bool undoing_helped =
      !last.measured || !last.measured->before ||
      last.measured->after.step_seconds < kClearlyFaster * last.measured->before->step_seconds;
  if (!last.refuted_gain || !undoing_helped) return required;
  return std::max(required, *last.refuted_gain + kSettledGain);
}

// Returns how many times as long steps have taken since the last change, if that change is to blame
// and can be undone.
std::optional<double> HarmOfLastChange(const History& history,
                                       const std::vector<double>& slowdowns) {
  if (!history.previous || !history.change || history.change->refuted_gain) return std::nullopt;
  // If a rank's speed has changed since, that explains the steps' times.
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
  // The kernels turn the keys that each query group selected into a list of 32-bit key indices.
  const double visible_keys = static_cast<double>(shape_.Groups().video().Pairs()) / shape_.tokens;
  footprint.bytes_per_query += 4 * MeanDensity(heads, 0) * visible_keys / shape_.group_size;

  Topology topology = {.links = links_};
  for (size_t rank = 0; rank < nodes_.size(); ++rank) {
    topology.ranks.push_back({.node = nodes_[rank], .slowdown = slowdowns[rank]});
  }
  // The model prices a typical clip, so the room that the largest clip leaves is scaled to that
  // size. One extra byte keeps rounding from ruling out UlyssesLayout itself, from which that room
  // is measured.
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
  const ModelCost predicted(PriceLayout(Model(heads, known), heads.blocks, history.layout));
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
                         .before = PriceLayout(model, heads.blocks, history.layout),
                         .after = PriceLayout(model, heads.blocks, *history.previous),
                         .changes = std::vector<std::string>(history.layout.size())};
    decision.reason = Text("layout ", history.version, " is taken back: its steps measured ",
                           std::lround(100 * (*harm - 1)), "% slower");
    change.refuted_gain = history.change->predicted_gain;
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
