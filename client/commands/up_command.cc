#include <absl/time/clock.h>

#include <cstdlib>

#include "client/commands/commands.h"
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

class UpCommand : public Command {
  Usage Describe() override {
    return {
        "up",
        "Run a cluster on this machine until Ctrl-C",
        {{"--workers", &workers_, "N", "Each runs one rank (default: one a GPU, or one on CPUs)"},
         {"--device", &device_, "cpu|gpu", "What they run on (default: GPUs if there are any)"},
         {"--state-dir", &state_folder_, "DIR", "Where its jobs and logs stay between starts"},
         {"--listen", &options_.listen, "HOST:PORT", "The API's address; port 0 takes any"},
         {"--http-listen", &options_.http_listen, "HOST:PORT", "The dashboard's address"}},
        {"dsv up", "dsv up --workers 4 --device cpu --state-dir ./cluster"}};
  }

  absl::Status Run() override {
    v1::JobSpec wanted;
    DSV_RETURN_IF_ERROR(SetJobKey("scheduling.device=" + device_, "", wanted));
    DSV_ASSIGN_OR_RETURN(const auto devices, ChooseDevices(wanted.scheduling().device(), workers_));
    options_.folder = ResolvePath(state_folder_, "");

    CatchInterrupts();
    DSV_ASSIGN_OR_RETURN(const auto cluster, LocalCluster::Start(options_));
    DSV_RETURN_IF_ERROR(cluster->StartWorkers(devices));
    PrintLines(AlignColumns({{"Coordinator", cluster->address()},
                             {"Dashboard", cluster->dashboard()},
                             {"Workers", devices.ToString()},
                             {"State", options_.folder.string()}}));
    PrintLine("Ready. Ctrl-C checkpoints the running jobs, which go on at the next `dsv up`.");

    while (InterruptCount() == 0) {
      DSV_RETURN_IF_ERROR(cluster->Supervise());
      absl::SleepFor(absl::Milliseconds(100));
    }
    PrintNotice("Stopping; Ctrl-C again skips the checkpoints.");
    cluster->RetireWorkers();
    return InterruptCount() > 1 ? Interrupted() : absl::OkStatus();
  }

  std::optional<int64_t> workers_;
  std::string device_;
  std::string state_folder_ = DefaultStateFolder();
  LocalCluster::Options options_{.listen = rpc::kDefaultCoordinatorAddress,
                                 .http_listen = "127.0.0.1:7471",
                                 .forget_ended_jobs = true};
};

}  // namespace

std::unique_ptr<Command> MakeUpCommand() { return std::make_unique<UpCommand>(); }

}  // namespace dsv::client
