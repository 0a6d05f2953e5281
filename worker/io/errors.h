#pragma once

#include <stdexcept>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace dsv::trainer {

// An error in the job, its files or their storage. The message is for the user.
class JobError : public std::runtime_error {
 public:
  explicit JobError(const std::string& message, bool transient = false)
      : std::runtime_error(message), transient_(transient) {}

  // Whether a retry could succeed, as after an I/O error or a stale network file handle.
  bool transient() const { return transient_; }

 private:
  bool transient_;
};

inline void OrThrow(const absl::Status& status) {
  if (status.ok()) return;
  throw JobError(std::string(status.message()),
                 absl::IsUnknown(status) || absl::IsUnavailable(status) ||
                     absl::IsAborted(status) || absl::IsDeadlineExceeded(status));
}

template <typename T>
T OrThrow(absl::StatusOr<T> result) {
  OrThrow(result.status());
  return *std::move(result);
}

}  // namespace dsv::trainer
