#pragma once

#include <chrono>

#include "absl/time/clock.h"

namespace dsv::rpc {

// The time by a clock that nobody can set, for leases and timers. It is good only for comparing
// with itself.
inline absl::Time MonotonicNow() {
  return absl::UnixEpoch() + absl::FromChrono(std::chrono::steady_clock::now().time_since_epoch());
}

}  // namespace dsv::rpc
