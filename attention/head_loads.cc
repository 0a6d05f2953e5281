#include "attention/head_loads.h"

#include "attention/sparsity/density.h"

namespace dsv::attention {

std::vector<layout::BlockLoad> LoadsOf(const sparsity::Controller& controller) {
  std::vector<layout::BlockLoad> loads(controller.options().blocks);
  int64_t index = 0;
  for (const sparsity::HeadSummary& head : controller.Summary()) {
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
  return loads;
}

}  // namespace dsv::attention
