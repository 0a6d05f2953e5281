// Times the links between ranks with the collective that attention uses.

#pragma once

#include <ATen/core/Tensor.h>

#include <span>

#include "attention/exchange/network.h"
#include "attention/layout/links.h"

namespace dsv::attention {

// The speed in bytes a second at which this rank sends to `receivers` and hears from `senders`, in
// equal parts, while every rank of `group` does the like; 0 if it has neither. Messages grow until
// they take long enough to time.
double MeasureSpeed(const ProcessGroup& group, at::Device device, std::span<const int> receivers,
                    std::span<const int> senders);

// The slowest that any rank of `all` finds in its own network, while all measure at once, so that a
// link which several ranks share counts for what each gets. A speed is 0 if there is no such link.
layout::Links MeasureLinks(const Network& network, const ProcessGroup& all);

}  // namespace dsv::attention
