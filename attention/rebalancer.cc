#include "attention/rebalancer.h"

#include <ATen/ATen.h>
#include <unistd.h>

#include <array>
#include <climits>
#include <cmath>
#include <map>

#include "attention/layout/rebalance.h"
#include "attention/sparsity/device.h"

namespace dsv::attention {
namespace {

// Ranks with one host name share a node's fast links.
std::vector<layout::Rank> FindNodes(const ProcessGroup& context, at::Device device) {
  std::array<char, HOST_NAME_MAX + 1> name{};
  gethostname(name.data(), HOST_NAME_MAX);
  const at::Tensor hosts = at::zeros({context.size()}, at::kLong);
  hosts[context.rank()].fill_(static_cast<int64_t>(std::hash<std::string_view>()(name.data())));
  context.SumOnHost(hosts, device);

  std::map<int64_t, int> nodes;
  std::vector<layout::Rank> ranks(context.size());
  for (int rank = 0; rank < context.size(); ++rank) {
    const int next = static_cast<int>(nodes.size());
    ranks[rank].node = nodes.emplace(hosts[rank].item<int64_t>(), next).first->second;
  }
  return ranks;
}

std::vector<layout::BlockLoad> LoadsOf(const sparsity::Controller& controller) {
  std::vector<layout::BlockLoad> loads(controller.options().blocks);
  int64_t index = 0;
  for (const sparsity::HeadSummary& head : controller.Summary()) {
    loads[index++ / controller.options().heads].push_back(
        {head.density, head.dense, head.key_unions});
  }
  return loads;
}

}  // namespace

Rebalancer::Rebalancer(const sparsity::Controller& controller, const layout::Costs& costs,
                       ProcessGroup context)
    : controller_(controller),
      costs_(costs),
      context_(std::move(context)),
      ranks_(FindNodes(context_, controller.options().device)) {}

bool Rebalancer::Update(int64_t step, bool heads_changed, layout::Layout& current,
                        std::vector<std::string>& notes) {
  if (heads_changed) gain_missed_.reset();
  const std::optional<double> required = layout::RequiredGain(changed_step_, step);
  if (!required || required == gain_missed_) return false;

  // One rank searches, since other processors may round another way.
  layout::Layout chosen;
  if (context_.rank() == 0) {
    layout::Proposal proposal = layout::Propose(Model(), LoadsOf(controller_), current);
    if (proposal.Gain() >= *required) chosen = std::move(proposal.layout);
  }
  chosen = Share(chosen);
  gain_missed_ = required;
  if (chosen.empty()) return false;
  current = std::move(chosen);
  changed_step_ = step;
  notes.push_back(c10::str("attention's work is shared out anew after step ", step));
  return true;
}

layout::CostModel Rebalancer::Model() const {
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
      .costs = costs_,
      .footprint =
          layout::ExchangeFootprint(static_cast<double>(options.head_dim * element_bytes))};

  // The model's own needs are unknown here, so a layout may take only a little more memory than
  // whole heads do.
  constexpr double kSpareMemoryShare = 1.0 / 32;
  layout::Topology topology = {
      .ranks = ranks_, .links = options.device.is_cpu() ? layout::kCpuLinks : layout::kGpuLinks};
  if (const auto memory = sparsity::DeviceMemoryBytes(options.device)) {
    const layout::AttentionFootprint& footprint = workload.footprint;
    topology.attention_memory_bytes =
        kSpareMemoryShare * static_cast<double>(*memory) +
        std::ceil(static_cast<double>(options.heads) / context_.size()) *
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
  context_.SumOnHost(count, device);
  fields.resize(count.item<int64_t>());
  if (fields.empty()) return {};
  const at::Tensor shared = at::tensor(fields);
  context_.SumOnHost(shared, device);

  layout::Layout blocks(controller_.options().blocks);
  for (int64_t first = 0; first < shared.numel(); first += kFields) {
    const double* item = shared.const_data_ptr<double>() + first;
    blocks[static_cast<size_t>(item[0])].push_back(
        {static_cast<int>(item[1]), static_cast<int>(item[2]), item[3], item[4], item[5] != 0});
  }
  return blocks;
}

}  // namespace dsv::attention
