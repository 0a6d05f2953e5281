#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>

#include "models/parameters.h"

namespace dsv::trainer {

// Gives elements [begin, begin + count) of a flattened parameter, on any device and in any type.
using WeightSource =
    std::function<at::Tensor(const model::Parameter& parameter, int64_t begin, int64_t count)>;

}  // namespace dsv::trainer
