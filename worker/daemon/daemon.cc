#include "worker/daemon/daemon.h"

#include <sys/prctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <csignal>
#include <cstdlib>

#include "absl/random/random.h"
#include "absl/strings/str_cat.h"
#include "common/rpc/clock.h"
#include "common/rpc/http_server.h"
#include "common/rpc/interfaces.h"
#include "common/rpc/protocol.h"
#include "common/rpc/server_process.h"
#include "common/system/install_paths.h"
#include "common/system/log.h"
#include "common/system/status_macros.h"
#include "common/system/version.h"
#include "worker/daemon/coordinator_link.h"

namespace dsv::daemon {
namespace {

constexpr absl::Duration kPollInterval = absl::Milliseconds(20);
// This exceeds the default lease, since an earlier daemon with the same id may still hold one.
constexpr absl::Duration kPredecessorWait = absl::Seconds(15);
constexpr absl::Duration kLastReportsWait = absl::Seconds(1);
constexpr absl::Duration kLongestShutdown = absl::Seconds(30);

absl::Status FillDefaults(DaemonOptions& options) {
  LaunchOptions& launch = options.ranks.launch;
  if (launch.trainer.empty()) {
    DSV_ASSIGN_OR_RETURN(launch.trainer, FindProgram("dsv-trainer"));
  } else if (access(launch.trainer.c_str(), X_OK) != 0) {
    return Invalid(FileError("run", launch.trainer).message());
  }
  if (const char* const token = getenv("DSV_WORKER_TOKEN")) options.coordinator.token = token;
  unsetenv("DSV_WORKER_TOKEN");
  if (launch.programs.allowed) {
    DSV_ASSIGN_OR_RETURN(launch.programs.account, ChooseProgramAccount(options.program_user));
    // A user's training program that runs as this user could otherwise read the daemon's memory.
    prctl(PR_SET_DUMPABLE, 0);
  }
  rpc::Endpoint coordinator;
  bool remote = false;
  for (const rpc::ChannelOptions& channel : rpc::SplitByAddress(options.coordinator)) {
    DSV_RETURN_IF_ERROR(rpc::OpenChannel(channel).status());
    DSV_ASSIGN_OR_RETURN(coordinator, rpc::ParseEndpoint(channel.address));
    remote |= !rpc::IsLoopback(coordinator.host);
  }
  if (launch.address == "auto") {
    DSV_ASSIGN_OR_RETURN(launch.address, rpc::AddressTowards(coordinator));
  } else if (launch.address.empty()) {
    if (remote) {
      return Invalid(
          "the coordinator is on another machine, so --address must say where other workers' "
          "ranks reach this one; `auto` takes the address that faces the coordinator");
    }
    launch.address = "127.0.0.1";
  }
  int port = 0;
  if (const absl::Status bound = ListenOnFreePort(launch.address, port).status(); !bound.ok()) {
    return Invalid("--address must be one of this machine's: ", bound.message());
  }
  return absl::OkStatus();
}

// Any user can listen on a loopback port. A worker with no credentials for verifying the
// coordinator therefore asks the kernel which user owns the socket.
bool ObeysOnlyItsOwner(const DaemonOptions& options) {
  const rpc::ChannelOptions& channel = options.coordinator;
  const auto is_local = [](const rpc::ChannelOptions& each) {
    return rpc::IsLoopback(rpc::ParseEndpoint(each.address).value_or(rpc::Endpoint()).host);
  };
  return options.http_security.owner_only ||
         (channel.token.empty() && channel.token_file.empty() && channel.tls_ca.empty() &&
          channel.tls_cert.empty() && !channel.insecure &&
          std::ranges::all_of(rpc::SplitByAddress(channel), is_local));
}

v1::Registration NewIdentity(const DaemonOptions& options) {
  std::array<char, HOST_NAME_MAX + 1> host{};
  gethostname(host.data(), HOST_NAME_MAX);
  v1::Registration identity;
  identity.set_protocol_version(rpc::kWorkerProtocolVersion);
  identity.set_release(std::string(Version()));
  identity.set_worker_id(options.worker_id.empty() ? host.data() : options.worker_id);
  identity.set_incarnation(
      absl::StrCat(absl::Hex(absl::Uniform<uint64_t>(absl::BitGen()), absl::kZeroPad16)));
  identity.set_address(options.ranks.launch.address);
  identity.set_host_name(host.data());
  identity.set_allows_programs(options.ranks.launch.programs.allowed);
  return identity;
}

absl::StatusOr<std::vector<LocalSlot>> ChooseSlots(const DaemonOptions& options,
                                                   const std::string& incarnation) {
  const Machine machine = InspectMachine();
  if (options.device == "cpu") return CpuSlots(options.slots, machine);
  const absl::StatusOr<std::vector<Gpu>> gpus = ListGpus();
  if (gpus.ok() && !gpus->empty() && options.trainer_has_cuda) {
    DSV_ASSIGN_OR_RETURN(auto slots, GpuSlots(options.slots, machine, *gpus, incarnation));
    for (const LocalSlot& slot : slots) DSV_RETURN_IF_ERROR(CheckUsable(*slot.gpu));
    return slots;
  }
  std::string obstacle(gpus.status().message());
  if (gpus.ok())
    obstacle = gpus->empty() ? "no whole GPU is visible" : "DSV was built without CUDA";
  if (options.device == "gpu" || !options.slots.gpus.empty()) {
    return absl::FailedPreconditionError("cannot offer GPUs: " + obstacle);
  }
  LogInfo("offering CPU slots", {{"reason", obstacle}});
  return CpuSlots(options.slots, machine);
}

// Waits for the first connection. It keeps waiting if the coordinator is unreachable, but fails if
// it is rejected, since that means a wrong flag. Returns CANCELLED if a signal arrives first.
absl::Status AwaitAttachment(const CoordinatorLink& link) {
  const absl::Time start = rpc::MonotonicNow();
  while (rpc::WaitForStopSignal(kPollInterval) == 0) {
    absl::Status status = link.status();
    if (status.ok()) return status;
    const bool duplicate =
        absl::IsAlreadyExists(status) && rpc::MonotonicNow() - start > kPredecessorWait;
    if (duplicate || absl::IsUnauthenticated(status) || absl::IsPermissionDenied(status) ||
        absl::IsInvalidArgument(status) || absl::IsFailedPrecondition(status)) {
      return absl::FailedPreconditionError(
          absl::StrCat("the coordinator refused this worker: ", status.message()));
    }
  }
  return absl::CancelledError();
}

// Waits until `done` returns true, `patience` has passed, or a signal arrives.
void Await(const std::function<bool()>& done, absl::Duration patience, bool supervised) {
  for (const absl::Time deadline = rpc::MonotonicNow() + patience;
       !done() && rpc::MonotonicNow() < deadline;) {
    const int signal = rpc::WaitForStopSignal(kPollInterval);
    if (signal == SIGINT || (signal == SIGTERM && !supervised)) return;
  }
}

// Lets the ranks checkpoint for up to `grace`, then kills them. This works without a coordinator,
// which will later find the checkpoints in the runs' folders.
void ShutDown(absl::Duration grace, bool supervised, Supervisor& supervisor, const Outbox& outbox,
              const CoordinatorLink& link) {
  if (grace > absl::ZeroDuration()) {
    LogInfo("leaving", {{"ranks_to_checkpoint", supervisor.running()}});
    supervisor.Leave();
    const auto done = [&] {
      // A rank may be waiting for a peer that never started, and only a coordinator would stop it.
      // So when disconnected, wait only for ranks that may have work to save.
      if (!link.status().ok()) return !supervisor.may_have_work_to_save();
      return supervisor.running() == 0 && outbox.backlog().checkpoints == 0;
    };
    Await(done, grace, supervised);
  }
  supervisor.KillAll("its worker shut down");
  const auto parted = [&] { return link.said_goodbye() || !link.status().ok(); };
  Await([&] { return supervisor.running() == 0 && outbox.backlog().reports == 0 && parted(); },
        kLastReportsWait, supervised);
}

}  // namespace

absl::Status RunDaemon(DaemonOptions options) {
  DSV_RETURN_IF_ERROR(FillDefaults(options));
  DSV_ASSIGN_OR_RETURN(const rpc::Listener listener,
                       rpc::CheckListener(options.http_address, options.http_security, "--http-"));
  const v1::Registration identity = NewIdentity(options);
  DSV_ASSIGN_OR_RETURN(std::vector<LocalSlot> slots, ChooseSlots(options, identity.incarnation()));
  LogInfo("starting", {{"slots", slots.size()}, {"device", slots.front().offer.device_name()}});

  Outbox outbox;
  Supervisor supervisor(options.ranks, std::move(slots), outbox);
  const CoordinatorLink link(options.coordinator, ObeysOnlyItsOwner(options), identity, supervisor,
                             outbox);
  const auto metrics = [&] {
    rpc::MetricsPage page("dsv-worker");
    page.Gauge("worker_attached", "1 while attached to the coordinator.", link.status().ok());
    supervisor.AddMetrics(page);
    return page.Serialize();
  };
  DSV_ASSIGN_OR_RETURN(const std::unique_ptr<rpc::HttpServer> http,
                       rpc::HttpServer::Start(
                           listener, {.ready = [&] { return link.status(); }, .metrics = metrics}));

  const absl::Status attached = AwaitAttachment(link);
  if (absl::IsCancelled(attached)) return absl::OkStatus();
  DSV_RETURN_IF_ERROR(attached);
  DSV_RETURN_IF_ERROR(
      rpc::WriteAddressFile(options.address_file, {{"http", http->endpoint().ToString()}}));

  int signal = 0;
  while (signal == 0) signal = rpc::WaitForStopSignal(absl::Hours(1));
  ShutDown(signal == SIGTERM ? options.ranks.grace : absl::ZeroDuration(), options.supervised,
           supervisor, outbox, link);
  rpc::ExitAtTheLatest(kLongestShutdown, 0);
  return absl::OkStatus();
}

}  // namespace dsv::daemon
