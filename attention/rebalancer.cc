#include "attention/rebalancer.h"

#include <ATen/ATen.h>

#include <span>
#include <utility>

#include "attention/head_loads.h"

namespace dsv::attention {
namespace {

// Returns rank 0's `values` on every rank. The other ranks pass an empty list.
std::vector<double> FromFirstRank(const Network& network, std::vector<double> values) {
  const at::Tensor count = at::tensor({static_cast<int64_t>(values.size())});
  network.group().SumOnHost(count, network.device());
  values.resize(count.item<int64_t>());
  if (values.empty()) return values;
  const at::Tensor sums = at::tensor(values);
  network.group().SumOnHost(sums, network.device());
  return {sums.const_data_ptr<double>(), sums.const_data_ptr<double>() + sums.numel()};
}

// Returns rank 0's layout on every rank. The other ranks pass an empty one.
layout::Layout FromFirstRank(const Network& network, const layout::Layout& layout) {
  constexpr size_t kFields = 6;
  std::vector<double> fields;
  for (size_t block = 0; block < layout.size(); ++block) {
    for (const layout::WorkItem& item : layout[block]) {
      fields.insert(fields.end(), {static_cast<double>(block), static_cast<double>(item.head),
                                   static_cast<double>(item.rank), item.begin, item.end,
                                   static_cast<double>(item.selective)});
    }
  }
  fields = FromFirstRank(network, std::move(fields));
  layout::Layout blocks;
  for (size_t first = 0; first < fields.size(); first += kFields) {
    const double* item = &fields[first];
    blocks.resize(static_cast<size_t>(item[0]) + 1);
    blocks.back().push_back(
        {static_cast<int>(item[1]), static_cast<int>(item[2]), item[3], item[4], item[5] != 0});
  }
  return blocks;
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
  // The history starts again at the first step, and whenever the caller has set a layout itself.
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
  layout::Layout chosen = FromFirstRank(network_, decision.proposal.layout);
  if (chosen.empty()) return false;
  const std::vector<double> reason =
      FromFirstRank(network_, std::vector<double>(decision.reason.begin(), decision.reason.end()));
  notes.push_back(c10::str("attention's layout changes after step ", step.number, "; ",
                           std::string(reason.begin(), reason.end())));
  history_.previous = std::exchange(history_.layout, chosen);
  history_.change = std::move(decision.change);
  ++history_.version;
  current = std::move(chosen);
  return true;
}

// The ranks exchange their times only when a decision is due, so other steps need no collective.
void Rebalancer::GatherTimes() {
  const auto steps = std::span(history_.steps).last(std::exchange(ungathered_, 0));
  const int ranks = network_.group().size();
  const at::Tensor times = at::zeros({std::ssize(steps), ranks}, at::kDouble);
  auto seconds = times.accessor<double, 2>();
  for (int64_t i = 0; i < std::ssize(steps); ++i) {
    seconds[i][network_.group().rank()] = steps[i].rank_seconds.front();
  }
  network_.group().SumOnHost(times, network_.device());
  for (int64_t i = 0; i < std::ssize(steps); ++i) {
    steps[i].rank_seconds.assign(seconds[i].data(), seconds[i].data() + ranks);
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
