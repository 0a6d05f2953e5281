// What a ProcessGroup sends through. It is apart because c10d's headers are slow to compile.

#pragma once

#include <exception>
#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace dsv::attention {

// For CPU tensors and for GPU tensors. Either may be null, but not both.
struct Backends {
  c10::intrusive_ptr<c10d::Backend> cpu;
  c10::intrusive_ptr<c10d::Backend> gpu;
};

// Gloo throws exceptions of its own, which callers could not tell from their own faults.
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
