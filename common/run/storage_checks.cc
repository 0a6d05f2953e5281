// The parts of run_layout.h that check whether a job's storage can be used.

#include <unistd.h>

#include <algorithm>
#include <random>

#include "absl/strings/ascii.h"
#include "common/job/job_spec.h"
#include "common/job/program.h"
#include "common/run/run_layout.h"
#include "common/system/files.h"
#include "common/system/printable.h"
#include "common/system/status_macros.h"

namespace dsv {

namespace fs = std::filesystem;

absl::Status CheckAttemptFolder(const fs::path& attempt, const std::string& token) {
  if (token.empty()) return absl::OkStatus();
  const absl::StatusOr<AttemptLabel> label = ReadAttemptLabel(attempt);
  if (label.ok() && label->token == token) return absl::OkStatus();
  if (absl::IsUnavailable(label.status())) return label.status();
  return absl::UnavailableError(
      absl::StrCat(attempt.string(), label.ok() ? " is another attempt's" : " is missing",
                   ": the run's folder was deleted or moved, or is not mounted there"));
}

absl::Status CheckInputsReadable(const std::vector<std::string>& inputs) {
  for (const std::string& input : inputs) {
    if (access(input.c_str(), R_OK) == 0) continue;
    return absl::UnavailableError(FileError("read", input).message());
  }
  return absl::OkStatus();
}

std::vector<std::string> InputsOf(const v1::JobSpec& spec) {
  if (spec.test_links()) return {};
  if (IsProgram(spec)) return {spec.program().folder()};
  std::vector<std::string> inputs;
  for (const v1::DatasetSpec& dataset : DatasetsOf(spec)) {
    inputs.push_back(dataset.data() + "/manifest.json");
  }
  if (!spec.model().pretrained().empty()) inputs.push_back(spec.model().pretrained());
  return inputs;
}

absl::Status CheckOutputName(const fs::path& output) {
  fs::path folder;
  for (const fs::path& part : output) {
    folder /= part;
    const std::string name = part.string();
    const bool scheme = name.size() > 2 && name.ends_with(':') &&
                        std::all_of(name.begin(), name.end() - 1, absl::ascii_isalnum);
    const bool variable = name.size() > 1 && name.starts_with('$') && !absl::ascii_isdigit(name[1]);
    if ((!scheme && !variable) || access(folder.c_str(), F_OK) == 0) continue;
    return Invalid(
        "output is ", Printable(output.string()), "; allowed: a folder",
        scheme ? ", not a URL. Mount the bucket, and name a path in it"
               : ", spelled out: variables such as " + Printable(name) + " are not expanded");
  }
  return absl::OkStatus();
}

absl::Status CheckWritable(const fs::path& folder) {
  constexpr size_t kBytes = 4096;  // Too large to be stored inline in an inode.
  const fs::path probe = folder / absl::StrCat(".probe-", absl::Hex(std::random_device()()));
  absl::Status status = WriteFileAtomically(probe, std::string(kBytes, ' '));
  unlink(probe.c_str());
  if (status.ok()) return status;
  // Remove the temporary file's name from the message, since it is random and would confuse users.
  const std::string message(status.message());
  return absl::UnavailableError(
      absl::StrCat("cannot write in ", folder.string(), message.substr(message.rfind(": "))));
}

}  // namespace dsv
