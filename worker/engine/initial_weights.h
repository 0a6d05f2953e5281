// The weights that a job starts from.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>

#include "dsv/v1/job_spec.pb.h"
#include "models/parameters.h"

namespace dsv::trainer {

// Gives elements [begin, begin + count) of a flattened parameter, on the CPU and in any type.
using WeightSource =
    std::function<at::Tensor(const model::Parameter& parameter, int64_t begin, int64_t count)>;

// `model.pretrained`'s, if there is one; otherwise, and for adapters, drawn from the seed. Throws
// JobError unless the pretrained model has each of `parameters` in the right shape.
WeightSource InitialWeights(const v1::JobSpec& job, const model::Parameters& parameters);

}  // namespace dsv::trainer
