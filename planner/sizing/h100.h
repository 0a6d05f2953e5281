// The H100 that `dsv plan` assumes. A running job uses its own calibration instead.

#pragma once

#include "attention/layout/costs.h"
#include "models/presets.h"

namespace dsv::planner {

// Costs for heads of `head_dim` channels. A size that was not measured is scaled from the next
// larger one, or from the largest.
layout::Costs H100Costs(int64_t head_dim);

// One block without its self-attention: forward, recomputation and backward.
double H100RestOfBlockSeconds(const ModelShape& model, double tokens);

}  // namespace dsv::planner
