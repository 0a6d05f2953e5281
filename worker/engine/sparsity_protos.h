// Between the job's messages and sparsity/, which knows none of them.

#pragma once

#include <cstdint>

#include "attention/sparsity/controller.h"
#include "dsv/v1/statistics.pb.h"
#include "worker/engine/job_attention.h"

namespace dsv::trainer {

// All but the dispatcher's threshold, which comes with the calibration.
sparsity::Options ToSparsityOptions(const JobAttentionOptions& options, int context_ranks);

// The job's stored calibration, or else rank 0's; the same on every rank.
v1::Calibration AgreeOnCalibration(const JobAttentionOptions& options, const ProcessGroup& job,
                                   int context_ranks);

v1::SparsitySnapshot TakeSnapshot(const sparsity::Controller& controller, int64_t step);

}  // namespace dsv::trainer
