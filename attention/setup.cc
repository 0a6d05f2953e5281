#include "attention/setup.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <bit>
#include <limits>

#include "attention/execution/schedule.h"
#include "attention/sparsity/device.h"
#include "attention/sparsity/measuring/calibration.h"

namespace dsv::attention {

namespace {

// Returns the sparsity options. The caller must set their `dense_above` unless the user did.
sparsity::Options SparsityOptions(const SelfAttentionOptions& options, int context_ranks) {
  sparsity::Options model = {.blocks = options.blocks,
                             .heads = options.heads,
                             .head_dim = options.head_dim,
                             .device = options.device,
                             .dtype = options.dtype,
                             .max_tokens = options.max_tokens,
                             .seed = options.seed};
  // When a head's queries are split into parts for several ranks, the cost model needs the number
  // of distinct keys that each part selects. Level i of KeyUnionShares measures that number for
  // 2^(i + 1) equal parts. An uneven split can give a rank a small part, so the last level has at
  // least twice as many parts as there are ranks, up to kMostUnionLevels levels.
  constexpr int kMostUnionLevels = 8;
  if (context_ranks > 1) {
    model.union_levels =
        std::min<int>(kMostUnionLevels, std::bit_width<unsigned>(context_ranks - 1) + 1);
  }
  return sparsity::ApplySettings(model, options.sparsity.value_or(sparsity::Settings()),
                                 options.steps);
}

layout::Costs AgreeOnCosts(const sparsity::Options& options, const ProcessGroup& all) {
  layout::Costs costs;
  if (all.rank() == 0) costs = sparsity::CachedCosts(options, sparsity::CalibrationFolder());
  const at::Tensor fields = at::from_blob(&costs, {sizeof(costs) / sizeof(double)}, at::kDouble);
  fields.copy_(GatherOnHost(all, options.device, fields)[0]);
  return costs;
}

}  // namespace

Calibration Calibrate(const SelfAttentionOptions& options, const ProcessGroup& all,
                      int context_ranks) {
  const sparsity::Options settings = SparsityOptions(options, context_ranks);
  sparsity::CheckKernelsOnce(settings, sparsity::CalibrationFolder());
  Calibration calibration = options.calibration.value_or(Calibration());
  // The kernels' timings are used only to choose between sparse and dense heads and to divide work
  // among ranks. A dense model without context parallelism does neither, so nothing is timed.
  if (!options.calibration && (options.sparsity || context_ranks > 1)) {
    calibration.costs = AgreeOnCosts(settings, all);
    calibration.dense_above = calibration.costs.BreakEvenDensity(options.max_tokens);
  }
  if (options.sparsity && options.sparsity->contains("dense_above")) {
    calibration.dense_above = settings.dense_above;
  }
  return calibration;
}

std::unique_ptr<sparsity::Controller> MakeController(const SelfAttentionOptions& options,
                                                     double dense_above, int context_ranks) {
  if (!options.sparsity) return nullptr;
  sparsity::Options settings = SparsityOptions(options, context_ranks);
  settings.dense_above = dense_above;
  return std::make_unique<sparsity::Controller>(settings);
}

int64_t ShardUnit(const SelfAttentionOptions& options) {
  return options.sparsity ? SparsityOptions(options, 1).group_size : layout::kDenseGroupSize;
}

int64_t SelectionBytes(at::Device device) {
  const std::optional<int64_t> memory = sparsity::DeviceMemoryBytes(device);
  return memory ? static_cast<int64_t>(*memory * layout::kSelectionMemoryShare)
                : std::numeric_limits<int64_t>::max();
}

int64_t AgreeOnKeptRows(const SelfAttentionOptions& options, const Network& network) {
  const int64_t usual =
      network.nodes().nodes() > 1 ? SelectionBytes(options.device) / options.blocks : 0;
  const at::Tensor allowed = at::tensor(options.kept_row_bytes.value_or(usual));
  return GatherOnHost(network.group(), options.device, allowed).min().item<int64_t>();
}

TokenRange ShardOf(const SelfAttentionOptions& options, int64_t tokens, int rank, int ranks) {
  return ShardTokens(rank, ranks, tokens, ShardUnit(options));
}

}  // namespace dsv::attention
