// Measures the bandwidth and latency between ranks by timing all-to-all, which attention uses too.

#pragma once

#include <ATen/core/Tensor.h>

#include <span>

#include "attention/exchange/network.h"
#include "attention/layout/links.h"

namespace dsv::attention {

// Returns the bytes per second at which this rank sends to `receivers` while it receives from
// `senders`, or 0 if both lists are empty. All ranks of `group` must call this together, each with
// its own lists. The messages are enlarged until they take long enough to time accurately.
double MeasureSpeed(const ProcessGroup& group, at::Device device, std::span<const int> receivers,
                    std::span<const int> senders);

// Measures the transfer speeds within every context-parallel group in `all`, and returns the lowest
// speeds found. All groups are measured at once, so that they compete for shared physical links as
// in training. The speed inside nodes is 0 if no node has two ranks of a group, and the speed
// between nodes is 0 if the group is on one node.
layout::Links MeasureLinks(const Network& network, const ProcessGroup& all);

}  // namespace dsv::attention
