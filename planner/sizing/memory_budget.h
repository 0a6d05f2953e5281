// How much of a device's memory is left for a rank's tensors.

#pragma once

#include "planner/sizing/workload.h"

namespace dsv::planner {

inline constexpr double kGiB = 1 << 30;

// The CUDA context is assumed to take this much of a job's `training.memory_limit_gib`.
inline constexpr double kContextBytes = kGiB;

// Estimates the GPU memory that a rank's NCCL communicators take. Once the trainer has created
// them, it uses a measurement instead.
double NcclBytes(const JobSize& job);

// The memory that the job's tensors may take on a device that has `memory_bytes`.
double UsableBytes(const JobSize& job, double memory_bytes);

}  // namespace dsv::planner
