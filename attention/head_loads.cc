#include "attention/head_loads.h"

#include <utility>

#include "attention/layout/defaults.h"
#include "attention/sparsity/controller.h"
#include "attention/sparsity/density.h"
#include "attention/sparsity/device.h"

namespace dsv::attention {

layout::HeadLoads LoadsOf(const sparsity::Controller& controller,
                          const std::vector<double>& band_shares) {
  std::vector<layout::BlockLoad> loads(controller.options().blocks);
  int64_t index = 0;
  for (const sparsity::HeadSummary& head : controller.Summary(band_shares)) {
    loads[index++ / controller.options().heads].push_back(
        {head.density, head.dense, head.key_unions});
  }
  const int64_t tokens = controller.TypicalTokens();
  for (int64_t block = 0; block < std::ssize(loads); ++block) {
    for (int band = 0; band < sparsity::kNoiseBands; ++band) {
      const std::vector<int64_t> counts = controller.KeyCounts(block, tokens, band);
      for (size_t head = 0; head < counts.size(); ++head) {
        loads[block][head].band_densities.push_back(
            counts[head] == sparsity::kDenseHead
                ? 1
                : controller.Geometry(tokens).Density(counts[head]));
      }
    }
  }
  return {controller.sparse(), std::move(loads), band_shares};
}

layout::AttentionShape ShapeOf(const SelfAttentionOptions& options,
                               const sparsity::Controller* controller) {
  layout::AttentionShape shape = {
      .blocks = static_cast<int>(options.blocks),
      .heads = static_cast<int>(options.heads),
      .head_dim = static_cast<int>(options.head_dim),
      .element_bytes = static_cast<int>(c10::elementSize(options.dtype)),
      .tokens = options.max_tokens,
      .group_size = layout::kDenseGroupSize};
  // The memory that the model needs outside attention is unknown here. So a new layout may use at
  // most this fraction of the GPU's memory more than the initial layout (UlyssesLayout) uses.
  constexpr double kSpareMemoryShare = 1.0 / 32;
  if (const auto memory = sparsity::DeviceMemoryBytes(options.device)) {
    shape.spare_bytes = kSpareMemoryShare * static_cast<double>(*memory);
  }
  if (controller == nullptr) return shape;
  const sparsity::Selector selector = controller->options().selector;
  shape.tokens = controller->TypicalTokens();
  shape.group_size = static_cast<int>(controller->group_size());
  shape.groups_by_content = controller->grouping() == sparsity::Grouping::kContent;
  shape.selection_channels =
      selector == sparsity::Selector::kWindow ? 0 : int{kernels::kFeatureRank};
  shape.may_fetch_selectively = selector != sparsity::Selector::kFullRank;
  return shape;
}

}  // namespace dsv::attention
