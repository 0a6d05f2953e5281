// The heads as the cost model takes them.

#pragma once

#include <vector>

#include "attention/layout/cost_model.h"
#include "attention/sparsity/controller.h"

namespace dsv::attention {

// By block, for the next step on a clip of the typical size.
std::vector<layout::BlockLoad> LoadsOf(const sparsity::Controller& controller);

}  // namespace dsv::attention
