#include "models/model.h"

#include <c10/util/Exception.h>

#include "models/families.h"
#include "models/family.h"

namespace dsv::model {

#define DSV_DECLARE(family)                                                               \
  namespace family {                                                                      \
  const Family& Description();                                                            \
  std::unique_ptr<Model> MakeModel(const ModelShape& shape, const BlockOptions& options); \
  }
DSV_FOR_EACH_FAMILY(DSV_DECLARE)

std::unique_ptr<Model> MakeModel(const ModelShape& shape, const BlockOptions& options) {
#define DSV_TRY(folder) \
  if (folder::Description().name() == shape.family) return folder::MakeModel(shape, options);
  DSV_FOR_EACH_FAMILY(DSV_TRY)
  TORCH_CHECK(false, "there is no family called ", shape.family);
}

}  // namespace dsv::model
