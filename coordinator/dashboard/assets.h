// The files of web/, and Chart.js, which the build embeds in the program.

#pragma once

#include <optional>
#include <string_view>

namespace dsv::dashboard {

// The contents of the file called `name`, with no folder.
std::optional<std::string_view> FindAsset(std::string_view name);

}  // namespace dsv::dashboard
