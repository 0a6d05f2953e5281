// Makes all ranks (training processes) fail together when one of them fails.

#pragma once

#include <functional>

#include "attention/exchange/process_group.h"

namespace dsv::trainer {

// Every rank calls this to run `work`, which must not communicate. If `work` throws on any rank,
// all ranks throw a JobError with the message from the lowest-numbered rank that failed. Otherwise
// the healthy ranks would hang in a later collective, waiting for the failed rank.
void RunOnAllOrNone(const attention::ProcessGroup& ranks, const std::function<void()>& work);

}  // namespace dsv::trainer
