#include "models/model.h"

#include <algorithm>

#include "models/family.h"

namespace dsv::model {

int64_t PaddedGlobalTokens(const std::vector<int64_t>& counts) {
  constexpr int64_t kMultiple = 128;
  return counts.empty() ? 0 : (std::ranges::max(counts) + kMultiple - 1) / kMultiple * kMultiple;
}

std::unique_ptr<Model> MakeModel(const ModelShape& shape, const BlockOptions& options) {
  if (&FamilyOf(shape) == &WanFamily()) return MakeWan(shape, options);
  return MakeHunyuanVideo(shape, options);
}

}  // namespace dsv::model
