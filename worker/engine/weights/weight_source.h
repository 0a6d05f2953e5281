#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>

#include "models/parameters.h"

namespace dsv::trainer {

// Returns the elements [begin, begin + count) of a flattened parameter. The result may be on any
// device and have any dtype.
using WeightSource =
    std::function<at::Tensor(const model::Parameter& parameter, int64_t begin, int64_t count)>;

}  // namespace dsv::trainer
