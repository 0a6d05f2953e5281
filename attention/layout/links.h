// The bandwidth and latency of the network links between ranks.

#pragma once

namespace dsv::layout {

// Each bandwidth is for one rank in one direction, while all ranks send at once.
struct Links {
  double intra_node_bytes_per_second = 0;
  double inter_node_bytes_per_second = 0;
  // The fixed time of an all-to-all exchange, however little data it moves.
  double latency_seconds = 0;

  // Returns a copy in which each field that is 0 is taken from `assumed`.
  constexpr Links Or(const Links& assumed) const {
    const auto either = [&](double Links::* figure) {
      return this->*figure > 0 ? this->*figure : assumed.*figure;
    };
    return {either(&Links::intra_node_bytes_per_second),
            either(&Links::inter_node_bytes_per_second), either(&Links::latency_seconds)};
  }
};

// The link speeds assumed for GPUs until measurements exist. Inside a node, an all-to-all is
// assumed to reach 80% of NVLink's nominal 450 GB/s. Between nodes, each GPU has 200 Gb/s.
inline constexpr Links kGpuLinks = {.intra_node_bytes_per_second = 360e9,
                                    .inter_node_bytes_per_second = 200e9 / 8,
                                    .latency_seconds = 20e-6};

// The link speeds assumed for CPUs: Gloo over loopback inside a node, and 10 Gb/s between nodes.
inline constexpr Links kCpuLinks = {.intra_node_bytes_per_second = 2e9,
                                    .inter_node_bytes_per_second = 10e9 / 8,
                                    .latency_seconds = 100e-6};

}  // namespace dsv::layout
