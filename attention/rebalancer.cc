#include "attention/rebalancer.h"

#include <ATen/ATen.h>

#include <span>
#include <utility>

#include "attention/head_loads.h"

namespace dsv::attention {
namespace {

// Broadcasts rank 0's `values`, a vector or a string. On other ranks, `values` must be empty.
template <typename Values>
Values FromFirstRank(const Network& network, Values values) {
  const at::Tensor count = at::tensor(std::ssize(values));
  network.group().SumOnHost(count, network.device());
  values.resize(count.item<int64_t>());
  if (values.empty()) return values;
  const at::Tensor bytes =
      at::from_blob(values.data(), {std::ssize(std::as_bytes(std::span(values)))}, at::kByte);
  const at::Tensor sums = network.group().rank() == 0 ? bytes.clone() : at::zeros_like(bytes);
  network.group().SumOnHost(sums, network.device());
  bytes.copy_(sums);
  return values;
}

}  // namespace

Rebalancer::Rebalancer(const sparsity::Controller& controller, const Network& network,
                       const layout::Costs& costs, const layout::Links& links)
    : controller_(controller),
      network_(network),
      costs_(costs),
      links_(links.Or(network.device().is_cpu() ? layout::kCpuLinks : layout::kGpuLinks)) {}

bool Rebalancer::Update(const Step& step, layout::Layout& current,
                        std::vector<std::string>& notes) {
  // Reset the history on the first call, and whenever the caller has replaced the layout.
  const bool starts = history_.layout != current;
  if (starts) {
    history_ = {.layout = current};
    ungathered_ = 0;
  }
  if (std::ssize(history_.steps) == layout::kRecentSteps) {
    history_.steps.erase(history_.steps.begin());
  }
  history_.step = step.number;
  history_.steps.emplace_back(step.record).layout_version = history_.version;
  if (++ungathered_ < layout::kReplanEverySteps && !step.heads_changed && !starts) return false;

  GatherTimes();
  layout::Decision decision;
  if (network_.group().rank() == 0) decision = Decide(step);
  const std::string reason = FromFirstRank(network_, decision.change ? decision.reason : "");
  if (reason.empty()) return false;
  layout::Layout chosen = std::move(decision.proposal.layout);
  chosen.resize(current.size());
  for (layout::BlockLayout& block : chosen) block = FromFirstRank(network_, std::move(block));
  notes.push_back(c10::str("attention's layout changes after step ", step.number, "; ", reason));
  history_.previous = std::exchange(history_.layout, chosen);
  history_.change = std::move(decision.change);
  ++history_.version;
  current = std::move(chosen);
  return true;
}

// Gathers all ranks' times for the steps since the last call. This runs only before the policy
// reconsiders the layout, so that other steps need no collective.
void Rebalancer::GatherTimes() {
  const auto steps = std::span(history_.steps).last(std::exchange(ungathered_, 0));
  std::vector<double> own;
  for (const layout::StepRecord& step : steps) own.push_back(step.rank_seconds.front());
  const at::Tensor times =
      GatherOnHost(network_.group(), network_.device(), at::tensor(own)).t().contiguous();
  for (int64_t i = 0; i < std::ssize(steps); ++i) {
    const double* first = times[i].const_data_ptr<double>();
    steps[i].rank_seconds.assign(first, first + times.size(1));
  }
}

layout::Decision Rebalancer::Decide(const Step& step) {
  std::vector<int> nodes(network_.group().size());
  for (int rank = 0; rank < std::ssize(nodes); ++rank) nodes[rank] = network_.nodes().NodeOf(rank);
  if (history_.change && !history_.change->measured) {
    history_.change->measured =
        layout::MeasureChange(history_.steps, history_.version, network_.group().size());
  }
  return layout::Policy(step.shape, costs_, links_, std::move(nodes))
      .Decide(LoadsOf(controller_, step.band_shares), history_);
}

}  // namespace dsv::attention
