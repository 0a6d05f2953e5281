#pragma once

#include <optional>
#include <string>
#include <vector>

namespace dsv {

// The name that `typed` most likely stands for, if any is close. A dotted name also matches by its
// last part, so that a key in the wrong section is found.
std::optional<std::string> NearestName(const std::string& typed,
                                       const std::vector<std::string>& names);

}  // namespace dsv
