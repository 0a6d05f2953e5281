#include "client/local/hardware.h"

#include <fcntl.h>
#include <unistd.h>

#include "common/data/json_fields.h"
#include "common/system/files.h"
#include "common/system/install_paths.h"
#include "common/system/status_macros.h"

namespace dsv::client {

absl::StatusOr<std::string> CaptureOutput(SpawnOptions probe) {
  int ends[2];
  if (pipe2(ends, O_CLOEXEC) != 0) return FileError("run", probe.argv.front());
  const UniqueFd reading(ends[0]);
  UniqueFd writing(ends[1]);
  probe.descriptors[STDOUT_FILENO] = writing.get();
  DSV_ASSIGN_OR_RETURN(const auto child, Subprocess::Spawn(probe));
  writing.Reset();
  std::string output;
  char buffer[4096];
  for (ssize_t count;
       (count = TEMP_FAILURE_RETRY(read(reading.get(), buffer, sizeof buffer))) > 0;) {
    output.append(buffer, count);
  }
  const ExitStatus exit = child->Wait();
  if (!exit.ok()) return absl::InternalError(probe.argv.front() + " " + exit.ToString());
  return output;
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
