#include "common/system/machine.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>

namespace dsv {

Machine InspectMachine() {
  Machine machine{.memory_bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE)};
  if (cpu_set_t cores; sched_getaffinity(0, sizeof(cores), &cores) == 0) {
    machine.cores = CPU_COUNT(&cores);
  }
  // If there is no limit these files hold "max", which fails to parse and so is skipped.
  int64_t limit = 0;
  int64_t period = 0;
  if (std::ifstream("/sys/fs/cgroup/cpu.max") >> limit >> period && period > 0) {
    machine.cores = static_cast<int>(std::clamp<int64_t>(limit / period, 1, machine.cores));
  }
  if (std::ifstream("/sys/fs/cgroup/memory.max") >> limit) {
    machine.memory_bytes = std::min(machine.memory_bytes, limit);
  }
  return machine;
}

}  // namespace dsv
