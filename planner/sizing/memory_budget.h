// Computes how much of a device's memory is left for the tensors of a rank (training process).

#pragma once

#include "planner/sizing/workload.h"

namespace dsv::planner {

inline constexpr double kGiB = 1 << 30;

// The bytes of a job's `training.memory_limit_gib` that we set aside for the CUDA context.
inline constexpr double kContextBytes = kGiB;

// Estimates the GPU memory that one rank's NCCL communicators take. After creating the
// communicators, the trainer measures their memory instead of relying on this estimate.
double NcclBytes(const JobSize& job);

// Returns the bytes that one rank's tensors may take on a device with `memory_bytes` in total.
double UsableBytes(const JobSize& job, double memory_bytes);

}  // namespace dsv::planner
