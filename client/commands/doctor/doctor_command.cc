#include <absl/strings/ascii.h>
#include <absl/strings/str_cat.h>

#include <algorithm>
#include <filesystem>

#include "client/commands/command.h"
#include "client/commands/doctor/link_check.h"
#include "client/commands/parameters.h"
#include "client/console.h"
#include "client/format.h"
#include "client/local/hardware.h"
#include "common/data/json_fields.h"
#include "common/system/install_paths.h"
#include "common/system/status_macros.h"
#include "common/system/version.h"

namespace dsv::client {
namespace {

// Running a program shows that its libraries load.
Finding CheckProgram(const std::string& name) {
  const absl::StatusOr<std::filesystem::path> program = FindProgram(name);
  if (!program.ok()) return Failure(name, program.status());
  absl::StatusOr<std::string> version = CaptureOutput({.argv = {program->string(), "--version"}});
  if (!version.ok()) return Failure(name, version.status());
  absl::StripAsciiWhitespace(&*version);
  if (!version->ends_with(Version())) {
    return {name, kFailed,
            absl::StrCat("it is ", *version, ", but dsv is ", std::string(Version()))};
  }
  return {name, kOk, program->string()};
}

absl::StatusOr<std::vector<Finding>> CheckWithPython() {
  DSV_ASSIGN_OR_RETURN(const SpawnOptions probe, PythonCommand("dsv.doctor", {}));
  DSV_ASSIGN_OR_RETURN(const std::string output, CaptureOutput(probe));
  try {
    const nlohmann::json document = ParseJson(output);
    std::vector<Finding> findings;
    for (const JsonField& each : JsonField(document).Elements()) {
      findings.push_back({each["name"].String(), each["status"].String(), each["detail"].String()});
    }
    return findings;
  } catch (const JsonError& error) {
    return absl::InternalError(absl::StrCat("dsv.doctor: ", error.what()));
  }
}

Finding CheckGpus(const absl::StatusOr<int>& gpus) {
  if (!gpus.ok()) return Failure("GPUs", gpus.status());
  if (*gpus == 0) return {"GPUs", kNote, "none found, so jobs run on CPUs"};
  if (BuiltWithCuda()) return {"GPUs", kOk, absl::StrCat(*gpus, " found")};
  return {"GPUs", kFailed, absl::StrCat(*gpus, " found, but DSV was built without CUDA")};
}

// NCCL connects a machine's ranks through shared memory, and containers get only 64 MiB by default.
Finding CheckSharedMemory(int gpus) {
  constexpr int64_t kWanted = 1 << 30;
  std::error_code error;
  const auto space = std::filesystem::space("/dev/shm", error);
  const int64_t free = error ? 0 : static_cast<int64_t>(space.available);
  const std::string detail = FormatBytes(free) + " free in /dev/shm";
  if (free >= kWanted) return {"shared memory", kOk, detail};
  return {"shared memory", gpus > 1 ? kFailed : kNote,
          detail + "; give NCCL 1 GiB or more, as with `docker run --shm-size 8g`"};
}

Finding CheckCoordinator(const rpc::ChannelOptions& channel) {
  const absl::StatusOr<std::unique_ptr<JobClient>> client = Connect(channel);
  if (!client.ok()) return Failure("coordinator", client.status());
  const absl::StatusOr<std::vector<v1::Worker>> workers = (*client)->Workers();
  if (absl::IsUnavailable(workers.status()) && channel.address == rpc::kDefaultCoordinatorAddress) {
    return {"coordinator", kNote, "none at " + channel.address + "; `dsv train` starts its own"};
  }
  if (!workers.ok()) return Failure("coordinator", workers.status());
  const int64_t ready = std::ranges::count(*workers, v1::WORKER_STATE_READY, &v1::Worker::state);
  return {"coordinator", ready > 0 ? kOk : kNote,
          absl::StrCat(channel.address, ", with ", Plural(ready, "worker"), " ready")};
}

struct {
  rpc::ChannelOptions channel;
  bool links = false;
  bool json = false;
} flags;

std::vector<Finding> CheckThisMachine() {
  std::vector<Finding> findings = {CheckProgram("dsv-coordinator"), CheckProgram("dsv-worker"),
                                   CheckProgram("dsv-trainer")};
  const absl::StatusOr<int> gpus = CountGpus();
  findings.push_back(CheckGpus(gpus));
  const absl::StatusOr<std::vector<Finding>> probed = CheckWithPython();
  std::ranges::copy(probed.ok() ? *probed : std::vector{Failure("Python", probed.status())},
                    std::back_inserter(findings));
  findings.push_back(CheckSharedMemory(gpus.value_or(0)));
  findings.push_back(CheckCoordinator(flags.channel));
  return findings;
}

void Print(const std::vector<Finding>& findings, const std::vector<WorkerLink>& links) {
  std::vector<std::vector<std::string>> rows;
  nlohmann::json document;
  for (const auto& [name, status, detail] : findings) {
    rows.push_back({status, name, detail});
    document["checks"].push_back({{"name", name}, {"status", status}, {"detail", detail}});
  }
  for (const auto& [from, to, speed] : links) {
    document["links"].push_back({{"workers", nlohmann::json::array({from, to})}, {"gbps", speed}});
  }
  flags.json ? PrintLine(document.dump(-1, ' ', true, nlohmann::json::error_handler_t::replace))
             : PrintLines(AlignColumns(std::move(rows)));
}

absl::Status Examine() {
  LinkCheck found;
  if (flags.links) {
    DSV_ASSIGN_OR_RETURN(const std::unique_ptr<JobClient> client, Connect(flags.channel));
    found = CheckLinks(*client);
  } else {
    found.findings = CheckThisMachine();
  }
  Print(found.findings, found.links);
  const int64_t failed = std::ranges::count(found.findings, kFailed, &Finding::status);
  return failed == 0 ? absl::OkStatus() : absl::AbortedError(Plural(failed, "check") + " failed");
}

}  // namespace

Command DoctorCommand() {
  Command command{"doctor",
                  "Check the installation, GPUs, driver, NCCL, shared memory and coordinator",
                  ConnectionParameters(flags.channel),
                  {"dsv doctor", "dsv doctor --links --coordinator head:7470 --token-file token"},
                  Examine};
  command.parameters.push_back(
      {"--links", &flags.links, "",
       "Instead, time the link between every two of the cluster's workers"});
  command.parameters.push_back({"--json", &flags.json, "", "Print JSON"});
  return command;
}

}  // namespace dsv::client
