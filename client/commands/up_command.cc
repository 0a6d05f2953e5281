#include <absl/time/clock.h>

#include <cstdlib>

#include "client/commands/command.h"
#include "client/console.h"
#include "client/format.h"
#include "client/local/interrupts.h"
#include "client/local/local_cluster.h"
#include "common/job/job_key.h"
#include "common/job/job_spec.h"
#include "common/rpc/endpoint.h"
#include "common/system/status_macros.h"

namespace dsv::client {
namespace {

std::string DefaultStateFolder() {
  const char* base = std::getenv("XDG_STATE_HOME");
  return std::string(base != nullptr && *base != '\0' ? base : "~/.local/state") + "/dsv";
}

struct {
  std::optional<int64_t> workers;
  std::string device;
  std::string state_folder = DefaultStateFolder();
  LocalCluster::Options options{.listen = rpc::kDefaultCoordinatorAddress,
                                .http_listen = "127.0.0.1:7471",
                                .forget_ended_jobs = true};
} flags;

absl::Status Up() {
  v1::JobSpec wanted;
  DSV_RETURN_IF_ERROR(SetJobKey("scheduling.device=" + flags.device, "", wanted));
  DSV_ASSIGN_OR_RETURN(const auto devices,
                       ChooseDevices(wanted.scheduling().device(), flags.workers));
  flags.options.folder = ResolvePath(flags.state_folder, "");

  CatchInterrupts();
  DSV_ASSIGN_OR_RETURN(const auto cluster, LocalCluster::Start(flags.options));
  DSV_RETURN_IF_ERROR(cluster->StartWorkers(devices));
  PrintLines(AlignColumns({{"Coordinator", cluster->address()},
                           {"Dashboard", cluster->dashboard()},
                           {"Workers", devices.ToString()},
                           {"State", flags.options.folder.string()}}));
  PrintLine("Ready. Ctrl-C checkpoints the running jobs, which go on at the next `dsv up`.");

  while (InterruptCount() == 0) {
    DSV_RETURN_IF_ERROR(cluster->Supervise());
    absl::SleepFor(absl::Milliseconds(100));
  }
  PrintNotice("Stopping; Ctrl-C again skips the checkpoints.");
  cluster->RetireWorkers();
  return InterruptCount() > 1 ? Interrupted() : absl::OkStatus();
}

}  // namespace

Command UpCommand() {
  return {
      "up",
      "Run a cluster on this machine until Ctrl-C",
      {{"--workers", &flags.workers, "N",
        "The number of ranks that can run at once (default: one per GPU, or one on CPUs)"},
       {"--device", &flags.device, "cpu|gpu", "What to train on (default: GPUs if there are any)"},
       {"--state-dir", &flags.state_folder, "DIR",
        "The folder that keeps jobs and logs between starts"},
       {"--listen", &flags.options.listen, "HOST:PORT", "The API's address; port 0 takes any"},
       {"--http-listen", &flags.options.http_listen, "HOST:PORT", "The dashboard's address"}},
      {"dsv up", "dsv up --workers 4 --device cpu --state-dir ./cluster"},
      Up};
}

}  // namespace dsv::client
