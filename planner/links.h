// How fast ranks reach each other.

#pragma once

#include "dsv/v1/scheduling_spec.pb.h"

namespace dsv::planner {

// Speeds are for one rank in one direction.
struct Links {
  double intra_node_bytes_per_second = 0;
  double inter_node_bytes_per_second = 0;
  // What one exchange costs however small it is.
  double latency_seconds = 0;
};

// For GPUs, H100s with NVLink inside a node and 200 Gb/s each between nodes; for CPUs, Gloo over
// loopback and 10 Gb/s.
Links DefaultLinks(v1::DeviceKind device);

}  // namespace dsv::planner
