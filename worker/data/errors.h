#pragma once

#include <stdexcept>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace dsv::data {

// A fault of the job or its files, which another attempt would meet again. The message is for the
// user.
class JobError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

inline void OrThrow(const absl::Status& status) {
  if (!status.ok()) throw JobError(std::string(status.message()));
}

template <typename T>
T OrThrow(absl::StatusOr<T> result) {
  OrThrow(result.status());
  return *std::move(result);
}

}  // namespace dsv::data
