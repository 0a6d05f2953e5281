#include "models/model.h"

#include <c10/util/Exception.h>

#include <algorithm>

#include "models/families.h"
#include "models/family.h"

namespace dsv::model {

#define DSV_DECLARE(family)                                                               \
  namespace family {                                                                      \
  const Family& Description();                                                            \
  std::unique_ptr<Model> MakeModel(const ModelShape& shape, const BlockOptions& options); \
  }
DSV_FOR_EACH_FAMILY(DSV_DECLARE)

int64_t PaddedGlobalTokens(const std::vector<int64_t>& counts) {
  constexpr int64_t kMultiple = 128;
  return counts.empty() ? 0 : (std::ranges::max(counts) + kMultiple - 1) / kMultiple * kMultiple;
}

std::unique_ptr<Model> MakeModel(const ModelShape& shape, const BlockOptions& options) {
#define DSV_TRY(folder) \
  if (folder::Description().name() == shape.family) return folder::MakeModel(shape, options);
  DSV_FOR_EACH_FAMILY(DSV_TRY)
  TORCH_CHECK(false, "there is no family called ", shape.family);
}

}  // namespace dsv::model
