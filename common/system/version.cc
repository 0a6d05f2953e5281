#include "common/system/version.h"

namespace dsv {

std::string_view Version() { return DSV_VERSION; }

}  // namespace dsv
