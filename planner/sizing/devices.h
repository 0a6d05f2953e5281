// Measured GPU speeds, used to predict a job's step time before the job runs. A running job does
// not use these figures, but times the kernels on its GPU.

#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>

#include "attention/layout/costs.h"
#include "models/presets.h"

namespace dsv::planner {

struct Device {
  // Returns attention's unit costs, in seconds, for heads of `head_dim` channels. For a head size
  // that was not measured, the costs are scaled from the next larger measured size, or from 256.
  layout::Costs AttentionCosts(int64_t head_dim) const;
  // Returns the time that one transformer block spends on `tokens` tokens outside self-attention,
  // summed over the forward pass, the recomputation of activations and the backward pass.
  double RestOfBlockSeconds(const ModelShape& model, double tokens) const;

  std::string_view name;
  double memory_gib;
  // The time of dense attention's forward and backward passes together, in bf16, for 12 heads at
  // 32,768 tokens. The three entries are for heads of 64, 128 and 256 channels.
  std::array<double, 3> dense_seconds;
  // RestOfBlockSeconds as measured for the Wan 1.3B model at 32,768 tokens.
  double rest_of_wan_block_seconds;
};

// Returns the GPUs whose speeds were measured. The first is the H100, which is the default.
std::span<const Device> Devices();

}  // namespace dsv::planner
