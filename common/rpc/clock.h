#pragma once

#include <chrono>

#include "absl/time/clock.h"

namespace dsv::rpc {

// Returns the time on a monotonic clock, for leases and timers. Do not compare it with wall time.
inline absl::Time MonotonicNow() {
  return absl::UnixEpoch() + absl::FromChrono(std::chrono::steady_clock::now().time_since_epoch());
}

}  // namespace dsv::rpc
