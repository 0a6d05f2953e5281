#pragma once

#include <absl/status/status.h>

#include <cstdint>
#include <optional>
#include <string>

namespace dsv::client {

// Refuses an option that is given and lies outside [least, most].
absl::Status CheckRange(const std::string& option, std::optional<int64_t> value, int64_t least,
                        int64_t most);

}  // namespace dsv::client
