// The c10d backends behind a ProcessGroup. They have their own header because c10d's headers are
// slow to compile.

#pragma once

#include <exception>
#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace dsv::attention {

// One backend carries CPU tensors, and the other GPU tensors. Either may be null, but not both.
struct Backends {
  c10::intrusive_ptr<c10d::Backend> cpu;
  c10::intrusive_ptr<c10d::Backend> gpu;
};

// Runs `call`, and turns Gloo's own exceptions into c10::DistBackendError, so that callers can tell
// a lost peer from a fault of their own.
template <typename Call>
auto ReportingPeers(const Call& call) {
  try {
    return call();
  } catch (const c10::Error&) {
    throw;
  } catch (const std::exception& error) {
    C10_THROW_ERROR(DistBackendError, c10::str("lost contact with another rank: ", error.what()));
  }
}

}  // namespace dsv::attention
