// Runs a test's body on several ranks, each in a process of its own.

#pragma once

#include <c10/core/Device.h>

#include <functional>

#include "attention/exchange/process_group.h"

namespace dsv::trainer {

// A failed check or an exception on any rank fails the test. With a CUDA device, all ranks share
// it, and the test is skipped if there is none. The calling process must never touch CUDA.
void OnRanks(int ranks, at::Device device, const std::function<void(const ProcessGroup&)>& body);

}  // namespace dsv::trainer
