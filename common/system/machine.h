#pragma once

#include <cstdint>

namespace dsv {

// The resources that this process may use, given its CPU affinity and its container's limits.
struct Machine {
  int cores = 1;
  int64_t memory_bytes = 0;
};

Machine InspectMachine();

}  // namespace dsv
