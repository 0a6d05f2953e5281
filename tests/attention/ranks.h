// Runs a test's body on several ranks, each in a process of its own.

#pragma once

#include <c10/core/Device.h>

#include <functional>

#include "worker/engine/rendezvous.h"

namespace dsv::attention {

// A failed check or an exception on any rank fails the test. With a CUDA device, each rank
// has its own GPU if there are enough, and otherwise all share the first; the test is skipped if
// there is none. The calling process must never touch CUDA.
void OnRanks(int ranks, at::Device device, const std::function<void(const ProcessGroup&)>& body);
// The same, for a body that splits the ranks.
void OnRanks(int ranks, at::Device device, const std::function<void(trainer::Rendezvous&)>& body);

// Within a body: this rank's device, of the kind of `device`.
at::Device OwnDevice(at::Device device);

}  // namespace dsv::attention
