#include "planner/links.h"

namespace dsv::planner {

Links DefaultLinks(v1::DeviceKind device) {
  if (device == v1::DEVICE_KIND_CPU) {
    return {.intra_node_bytes_per_second = 2e9,
            .inter_node_bytes_per_second = 10e9 / 8,
            .latency_seconds = 100e-6};
  }
  // NVLink's nominal 450 GB/s, at the 80% that an all-to-all is assumed to reach.
  return {.intra_node_bytes_per_second = 360e9,
          .inter_node_bytes_per_second = 200e9 / 8,
          .latency_seconds = 20e-6};
}

}  // namespace dsv::planner
