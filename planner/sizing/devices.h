// Measured speeds of GPUs, from which a job's step is predicted before the job runs. A running job
// times its own device instead.

#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>

#include "attention/layout/costs.h"
#include "models/presets.h"

namespace dsv::planner {

struct Device {
  // Returns the costs for heads of `head_dim` channels. A size that was not measured is scaled from
  // the next larger one, or from the largest.
  layout::Costs AttentionCosts(int64_t head_dim) const;
  // Returns the time of one block without its self-attention, for the forward pass, recomputation
  // and the backward pass.
  double RestOfBlockSeconds(const ModelShape& model, double tokens) const;

  std::string_view name;
  double memory_gib;
  // The time of dense attention's forward and backward passes together, in bf16, for 12 heads at
  // 32,768 tokens. The heads have 64, 128 and 256 channels.
  std::array<double, 3> dense_seconds;
  // The time of one Wan 1.3B block at 32,768 tokens, without its self-attention.
  double rest_of_wan_block_seconds;
};

// The first device, the H100, is the one that is assumed unless another is named.
std::span<const Device> Devices();

}  // namespace dsv::planner
