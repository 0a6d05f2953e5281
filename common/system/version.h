#pragma once

#include <string_view>

namespace dsv {

// The release, as in "0.3.0".
std::string_view Version();

}  // namespace dsv
