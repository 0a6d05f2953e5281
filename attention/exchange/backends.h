// Holds the c10d backends (Gloo, NCCL) that a ProcessGroup uses. This is separate from
// process_group.h because c10d's headers are slow to compile.

#pragma once

#include <exception>
#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace dsv::attention {

// One backend carries CPU tensors, and the other GPU tensors. Either may be null, but not both.
struct Backends {
  c10::intrusive_ptr<c10d::Backend> cpu;
  c10::intrusive_ptr<c10d::Backend> gpu;
};

// Runs `call`, and rethrows Gloo's exceptions as c10::DistBackendError, so that callers can tell a
// lost connection to another rank from an error on this rank.
template <typename Call>
auto TranslateGlooErrors(const Call& call) {
  try {
    return call();
  } catch (const c10::Error&) {
    throw;
  } catch (const std::exception& error) {
    C10_THROW_ERROR(DistBackendError, c10::str("lost contact with another rank: ", error.what()));
  }
}

}  // namespace dsv::attention
