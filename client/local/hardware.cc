#include "client/local/hardware.h"

#include <sys/mman.h>
#include <unistd.h>

#include "client/local/interrupts.h"
#include "common/data/json_fields.h"
#include "common/system/files.h"
#include "common/system/install_paths.h"
#include "common/system/status_macros.h"

namespace dsv::client {

absl::StatusOr<std::string> CaptureOutput(SpawnOptions command, bool is_helper) {
  const UniqueFd output(memfd_create("output", MFD_CLOEXEC));
  if (!output.valid()) return FileError("run", command.argv.front());
  command.descriptors[STDOUT_FILENO] = output.get();
  if (is_helper) {
    DSV_RETURN_IF_ERROR(RunHelper(command));
  } else {
    DSV_ASSIGN_OR_RETURN(const auto child, Subprocess::Spawn(command));
    const ExitStatus exit = child->Wait();
    if (!exit.ok()) return absl::InternalError(command.argv.front() + " " + exit.ToString());
  }
  return ReadFile(absl::StrCat("/proc/self/fd/", output.get()));
}

bool BuiltWithCuda() { return DSV_HAS_CUDA; }

absl::StatusOr<int> CountGpus() {
  DSV_ASSIGN_OR_RETURN(const auto worker, FindProgram("dsv-worker"));
  DSV_ASSIGN_OR_RETURN(const std::string listing,
                       CaptureOutput({.argv = {worker.string(), "--list-gpus"}}));
  try {
    const nlohmann::json gpus = ParseJson(listing);
    return static_cast<int>(JsonField(gpus).Elements().size());
  } catch (const JsonError& error) {
    return absl::InternalError(std::string("dsv-worker --list-gpus: ") + error.what());
  }
}

}  // namespace dsv::client
