#pragma once

#include <functional>

#include "attention/exchange/process_group.h"

namespace dsv::trainer {

// Runs `work`, which must not communicate. If it throws on any rank, every rank throws JobError
// with the message of the first that failed, so that all take the same way afterwards.
void RunOnAllOrNone(const attention::ProcessGroup& ranks, const std::function<void()>& work);

}  // namespace dsv::trainer
