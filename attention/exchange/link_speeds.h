// Measures the bandwidth and latency between ranks with all-to-all, which attention also uses.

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

// Measures all context-parallel groups in `all` at the same time, so that groups which share a
// physical link compete for it as they do in training. Returns the lowest speeds found. The speed
// inside nodes is 0 if no node has two ranks of a group, and the speed between nodes is 0 if the
// group is on one node.
layout::Links MeasureLinks(const Network& network, const ProcessGroup& all);

}  // namespace dsv::attention
