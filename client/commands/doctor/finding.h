// One line of what `dsv doctor` prints.

#pragma once

#include <absl/status/status.h>

#include <string>

namespace dsv::client {

inline constexpr char kOk[] = "ok";
inline constexpr char kNote[] = "note";  // Informational; it does not prevent training.
inline constexpr char kFailed[] = "failed";

struct Finding {
  std::string name;
  std::string status;
  std::string detail;
};

inline Finding Failure(const std::string& name, const absl::Status& status) {
  return {name, kFailed, std::string(status.message())};
}

}  // namespace dsv::client
