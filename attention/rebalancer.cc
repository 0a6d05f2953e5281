#include "attention/rebalancer.h"

#include <ATen/ATen.h>

#include <cmath>
#include <utility>

#include "attention/head_loads.h"
#include "attention/sparsity/device.h"

namespace dsv::attention {
namespace {

constexpr size_t kTimedSteps = 16;

}  // namespace

bool Rebalancer::Update(const Step& step, layout::Layout& current,
                        std::vector<std::string>& notes) {
  if (steps_.size() == kTimedSteps) steps_.erase(steps_.begin());
  steps_.push_back(step.timed);
  if (step.heads_changed) gain_missed_.reset();
  const std::optional<double> required = layout::RequiredGain(changed_step_, step.number);
  if (!required) return false;
  if (trial_ && TrialFailed()) {
    current = std::move(trial_->previous);
    refuted_gain_ = trial_->predicted_gain;
    trial_.reset();
    steps_.clear();
    changed_step_ = step.number;
    notes.push_back(c10::str(
        "attention's last layout measured slower, and is taken back after step ", step.number));
    return true;
  }
  trial_.reset();
  if (required == gain_missed_) return false;

  // One rank searches, since other processors may round another way.
  layout::Layout chosen;
  double gain = 0;
  if (network_.group().rank() == 0) {
    layout::Proposal proposal =
        layout::Propose(Model(step.band_shares), LoadsOf(controller_), current);
    gain = proposal.Gain();
    if (gain >= layout::GainAfterRefutation(*required, refuted_gain_)) {
      chosen = std::move(proposal.layout);
    }
  }
  chosen = Share(chosen);
  gain_missed_ = required;
  if (chosen.empty()) return false;
  trial_ = {std::exchange(current, std::move(chosen)), std::exchange(steps_, {}), gain};
  refuted_gain_ = 0;
  changed_step_ = step.number;
  notes.push_back(c10::str("attention's work is shared out anew after step ", step.number));
  return true;
}

// By the first rank's clock.
bool Rebalancer::TrialFailed() const {
  const bool slower =
      network_.group().rank() == 0 && layout::MeasuredSlowdown(trial_->steps_before, steps_);
  const at::Tensor verdict = at::tensor({static_cast<int64_t>(slower)});
  network_.group().SumOnHost(verdict, network_.device());
  return verdict.item<int64_t>() != 0;
}

layout::CostModel Rebalancer::Model(const std::vector<double>& band_shares) const {
  const sparsity::Options& options = controller_.options();
  const auto element_bytes = static_cast<int>(c10::elementSize(options.dtype));
  const layout::Workload workload = {
      .tokens = controller_.TypicalTokens(),
      .group_size = static_cast<int>(controller_.group_size()),
      .head_dim = static_cast<int>(options.head_dim),
      .element_bytes = element_bytes,
      .selection_channels =
          options.selector == sparsity::Selector::kWindow ? 0 : int{kernels::kFeatureRank},
      .may_fetch_selectively = options.selector != sparsity::Selector::kFullRank,
      .takes_cells = controller_.grouping() == sparsity::Grouping::kContent,
      .costs = options_.costs,
      .footprint = layout::ExchangeFootprint(static_cast<double>(options.head_dim * element_bytes)),
      .kept_row_bytes = static_cast<double>(options_.kept_row_bytes),
      .band_shares = band_shares};

  // The model's own needs are unknown here, so a layout may take only a little more memory than
  // whole heads do.
  constexpr double kSpareMemoryShare = 1.0 / 32;
  layout::Topology topology = {
      .links = options_.links.Or(options.device.is_cpu() ? layout::kCpuLinks : layout::kGpuLinks)};
  for (int rank = 0; rank < network_.group().size(); ++rank) {
    topology.ranks.push_back({.node = network_.nodes().NodeOf(rank)});
  }
  if (const auto memory = sparsity::DeviceMemoryBytes(options.device)) {
    const layout::AttentionFootprint& footprint = workload.footprint;
    topology.attention_memory_bytes =
        kSpareMemoryShare * static_cast<double>(*memory) +
        std::ceil(static_cast<double>(options.heads) / network_.group().size()) *
            static_cast<double>(workload.tokens) *
            (footprint.bytes_per_query + footprint.bytes_per_key);
  }
  return {workload, topology};
}

layout::Layout Rebalancer::Share(const layout::Layout& first_ranks) const {
  constexpr int64_t kFields = 6;
  std::vector<double> fields;
  for (size_t block = 0; block < first_ranks.size(); ++block) {
    for (const layout::WorkItem& item : first_ranks[block]) {
      fields.insert(fields.end(), {static_cast<double>(block), static_cast<double>(item.head),
                                   static_cast<double>(item.rank), item.begin, item.end,
                                   static_cast<double>(item.selective)});
    }
  }
  const at::Device device = controller_.options().device;
  const at::Tensor count = at::tensor({static_cast<int64_t>(fields.size())});
  network_.group().SumOnHost(count, device);
  fields.resize(count.item<int64_t>());
  if (fields.empty()) return {};
  const at::Tensor shared = at::tensor(fields);
  network_.group().SumOnHost(shared, device);

  layout::Layout blocks(controller_.options().blocks);
  for (int64_t first = 0; first < shared.numel(); first += kFields) {
    const double* item = shared.const_data_ptr<double>() + first;
    blocks[static_cast<size_t>(item[0])].push_back(
        {static_cast<int>(item[1]), static_cast<int>(item[2]), item[3], item[4], item[5] != 0});
  }
  return blocks;
}

}  // namespace dsv::attention
