// How fast ranks reach each other.

#pragma once

namespace dsv::layout {

// Speeds are for one rank in one direction, while all ranks send.
struct Links {
  double intra_node_bytes_per_second = 0;
  double inter_node_bytes_per_second = 0;
  // What one exchange costs however small it is.
  double latency_seconds = 0;

  // With `assumed` in place of the figures that are 0.
  constexpr Links Or(const Links& assumed) const {
    const auto either = [&](double Links::* figure) {
      return this->*figure > 0 ? this->*figure : assumed.*figure;
    };
    return {either(&Links::intra_node_bytes_per_second),
            either(&Links::inter_node_bytes_per_second), either(&Links::latency_seconds)};
  }
};

// H100s with 200 Gb/s each between nodes, and inside one NVLink's nominal 450 GB/s at the 80% that
// an all-to-all is assumed to reach.
inline constexpr Links kGpuLinks = {.intra_node_bytes_per_second = 360e9,
                                    .inter_node_bytes_per_second = 200e9 / 8,
                                    .latency_seconds = 20e-6};

// Gloo over loopback and 10 Gb/s.
inline constexpr Links kCpuLinks = {.intra_node_bytes_per_second = 2e9,
                                    .inter_node_bytes_per_second = 10e9 / 8,
                                    .latency_seconds = 100e-6};

}  // namespace dsv::layout
