#include "client/option_range.h"

#include "common/system/status_macros.h"

namespace dsv::client {

absl::Status CheckRange(const std::string& option, std::optional<int64_t> value, int64_t least,
                        int64_t most) {
  if (!value || (*value >= least && *value <= most)) return absl::OkStatus();
  return Invalid(option, " is ", *value, "; allowed: a whole number from ", least, " to ", most);
}

}  // namespace dsv::client
