#pragma once

#include <functional>

#include "worker/parallel/process_group.h"

namespace dsv::train {

// Runs `work`, which must not communicate. If it throws on any rank, every rank throws JobError
// with the message of the first that failed, so that all take the same way afterwards.
void RunOnAllOrNone(const parallel::ProcessGroup& ranks, const std::function<void()>& work);

}  // namespace dsv::train
