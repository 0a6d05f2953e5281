#pragma once

#include <cstdint>

namespace dsv {

// What this process may use, within its affinity and its container's limits.
struct Machine {
  int cores = 1;
  int64_t memory_bytes = 0;
};

Machine InspectMachine();

}  // namespace dsv
