#include "client/local/local_cluster.h"

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <numeric>

#include "client/console.h"
#include "client/format.h"
#include "client/local/hardware.h"
#include "client/local/interrupts.h"
#include "client/option_range.h"
#include "common/data/json_fields.h"
#include "common/rpc/clock.h"
#include "common/rpc/interfaces.h"
#include "common/run/run_layout.h"
#include "common/system/install_paths.h"
#include "common/system/machine.h"
#include "common/system/status_macros.h"

namespace dsv::client {
namespace {

namespace fs = std::filesystem;

constexpr int kMaxWorkers = 256;
constexpr int kMaxRecentDeaths = 3;
constexpr absl::Duration kRecent = absl::Minutes(1);
constexpr absl::Duration kStartLimit = absl::Minutes(2);
constexpr absl::Duration kRetryPause = absl::Seconds(3);
constexpr absl::Duration kStopLimit = absl::Seconds(10);
constexpr absl::Duration kPollInterval = absl::Milliseconds(20);

std::string LastLines(const fs::path& log) {
  constexpr ptrdiff_t kShown = 3;
  const std::vector<std::string> lines =
      absl::StrSplit(ReadFile(log).value_or(""), '\n', absl::SkipEmpty());
  return absl::StrJoin(lines.end() - std::min(kShown, std::ssize(lines)), lines.end(), "\n");
}

void Append(std::vector<std::string>& words, const std::vector<std::string>& more) {
  words.insert(words.end(), more.begin(), more.end());
}

absl::Status CheckHasGpus(v1::DeviceKind wanted, int gpus) {
  if (wanted != v1::DEVICE_KIND_GPU || gpus > 0) return absl::OkStatus();
  return Invalid("the device is 'gpu'; allowed: cpu, since ",
                 BuiltWithCuda() ? "no GPU was found" : "DSV was built without CUDA");
}

// The arguments that give each worker daemon its slots.
std::vector<std::vector<std::string>> SlotArguments(const LocalDevices& devices) {
  std::vector<std::vector<std::string>> daemons;
  if (devices.nodes > 0) {
    const std::string slots = absl::StrCat((devices.workers + devices.nodes - 1) / devices.nodes);
    daemons.assign(devices.nodes, devices.gpus > 0 ? std::vector<std::string>{"--device", "gpu"}
                                                   : std::vector<std::string>{
                                                         "--device", "cpu", "--cpu-slots", slots});
    return daemons;
  }
  if (devices.workers <= devices.gpus) {
    // Use one daemon, since NCCL uses direct GPU links only if each rank sees all the GPUs.
    std::vector<int> gpus(devices.workers);
    std::iota(gpus.begin(), gpus.end(), 0);
    daemons.push_back({"--device", "gpu", "--gpus", absl::StrJoin(gpus, ",")});
    return daemons;
  }
  for (int index = 0; index < devices.workers; ++index) {
    if (devices.gpus == 0) {
      daemons.push_back({"--device", "cpu", "--threads", absl::StrCat(devices.threads)});
    } else {
      const std::string gpu = absl::StrCat(index % devices.gpus);
      daemons.push_back({"--device", "gpu", "--gpus", gpu, "--share-gpus", "1"});
    }
  }
  return daemons;
}

}  // namespace

std::string LocalDevices::ToString() const {
  if (nodes > 0) {
    return absl::StrCat(Plural(workers, "rank"), " on the ", gpus > 0 ? "GPUs" : "CPUs", " of ",
                        Plural(nodes, "node"));
  }
  const std::string who = Plural(workers, "worker");
  if (gpus == 0)
    return absl::StrCat(who, " on CPUs, with ", Plural(threads, "thread"), " a worker");
  if (workers <= gpus) return absl::StrCat("1 worker on ", workers, " of ", Plural(gpus, "GPU"));
  return absl::StrCat(who, " taking turns on ", Plural(gpus, "GPU"),
                      ", which is slower than one worker a GPU");
}

absl::StatusOr<LocalDevices> ChooseDevices(v1::DeviceKind wanted, std::optional<int64_t> workers) {
  DSV_RETURN_IF_ERROR(CheckRange("--workers", workers, 1, kMaxWorkers));
  LocalDevices devices;
  if (wanted != v1::DEVICE_KIND_CPU && BuiltWithCuda()) {
    DSV_ASSIGN_OR_RETURN(devices.gpus, CountGpus());
  }
  DSV_RETURN_IF_ERROR(CheckHasGpus(wanted, devices.gpus));
  devices.workers = static_cast<int>(workers.value_or(std::max(devices.gpus, 1)));
  devices.threads = std::max(InspectMachine().cores / devices.workers, 1);
  return devices;
}

absl::StatusOr<LocalDevices> ChooseSlurmDevices(v1::DeviceKind wanted,
                                                std::optional<int64_t> ranks) {
  LocalDevices devices;
  DSV_ASSIGN_OR_RETURN(devices.allocation,
                       InspectSlurmAllocation(wanted != v1::DEVICE_KIND_CPU && BuiltWithCuda()));
  devices.nodes = static_cast<int>(devices.allocation.size());
  for (const SlurmNode& node : devices.allocation) devices.gpus += node.gpus;
  DSV_RETURN_IF_ERROR(CheckHasGpus(wanted, devices.gpus));
  const int most = devices.gpus > 0 ? devices.gpus : devices.nodes * kMaxWorkers;
  DSV_RETURN_IF_ERROR(CheckRange("--workers", ranks, 1, most));
  devices.workers = static_cast<int>(ranks.value_or(std::max(devices.gpus, devices.nodes)));
  return devices;
}

absl::StatusOr<std::unique_ptr<LocalCluster>> LocalCluster::Start(const Options& options) {
  DSV_RETURN_IF_ERROR(CreateFolders(options.folder));
  absl::StatusOr<UniqueFd> lock = LockFile(options.folder / "cluster.lock");
  if (absl::IsFailedPrecondition(lock.status())) {
    return absl::FailedPreconditionError(options.folder.string() + " is in use by another dsv");
  }
  DSV_RETURN_IF_ERROR(lock.status());
  std::unique_ptr<LocalCluster> cluster(new LocalCluster(options.folder, *std::move(lock)));
  DSV_RETURN_IF_ERROR(cluster->StartCoordinator(options));
  return cluster;
}

LocalCluster::LocalCluster(fs::path folder, UniqueFd lock)
    : folder_(std::move(folder)), lock_(std::move(lock)) {}

LocalCluster::~LocalCluster() {
  // Stop the coordinator first, so that it does not treat the workers' exit as a failure.
  if (coordinator_.process) {
    coordinator_.process->Signal(SIGINT);
    coordinator_.process->WaitFor(kStopLimit);
  }
  // srun answers a single SIGINT by printing its status, so under Slurm send SIGTERM.
  for (Daemon& worker : workers_) worker.process->Signal(credentials_ ? SIGTERM : SIGINT);
  for (Daemon& worker : workers_) worker.process->WaitFor(kStopLimit);
  if (std::error_code ignored; credentials_) fs::remove_all(credentials_->folder, ignored);
}

rpc::ChannelOptions LocalCluster::channel() const {
  if (!credentials_) return {.address = address_};
  return {.address = address_,
          .token_file = credentials_->submitter_token(),
          .tls_ca = credentials_->certificate()};
}

absl::Status LocalCluster::StartCoordinator(const Options& options) {
  DSV_ASSIGN_OR_RETURN(const fs::path program, FindProgram("dsv-coordinator"));
  std::vector<std::string> common = {program, "--state-dir", folder_, "--supervised"};
  if (!options.forget_ended_jobs) Append(common, {"--keep-ended-days", "0"});
  std::string first_listen = options.listen;
  if (options.slurm) {
    const std::string host = rpc::OwnAddress();
    first_listen = rpc::Endpoint{host, 0}.ToString();
    credentials_ = {folder_ / "credentials"};
    DSV_RETURN_IF_ERROR(credentials_->Create(host));
    Append(common, {"--tls-cert", credentials_->certificate(), "--tls-key", credentials_->key(),
                    "--tokens-file", credentials_->tokens()});
    // Compute nodes often have a web proxy set, which gRPC would go through.
    setenv("no_grpc_proxy", host.c_str(), /*overwrite=*/1);
  } else {
    common.emplace_back("--private");
  }
  const auto arguments = [&](const std::string& listen, const std::string& http_listen) {
    std::vector<std::string> all = common;
    Append(all, {"--listen", listen, "--http-listen", http_listen});
    return all;
  };
  coordinator_ = {"coordinator", arguments(first_listen, options.http_listen)};
  DSV_RETURN_IF_ERROR(Launch(coordinator_));
  DSV_RETURN_IF_ERROR(AwaitReady(coordinator_));
  try {
    const nlohmann::json document = ReadJsonFile(FileOf(coordinator_, ".json"));
    const JsonField addresses(document);
    address_ = addresses["grpc"].String();
    dashboard_ = addresses["dashboard"].String();
    // A restarted coordinator must listen on the same addresses, so that the workers find it.
    coordinator_.argv = arguments(address_, addresses["http"].String());
  } catch (const JsonError& error) {
    return absl::InternalError(absl::StrCat("the coordinator's address file: ", error.what()));
  }
  return absl::OkStatus();
}

absl::Status LocalCluster::StartWorkers(const LocalDevices& devices) {
  DSV_ASSIGN_OR_RETURN(const fs::path program, FindProgram("dsv-worker"));
  for (const std::vector<std::string>& slots : SlotArguments(devices)) {
    Daemon worker{absl::StrCat("worker-", workers_.size())};
    if (credentials_) worker.argv = SrunOn(devices.allocation[workers_.size()]);
    Append(worker.argv, {program, "--coordinator", address_, "--worker-id", worker.name,
                         "--http-listen", "127.0.0.1:0", "--supervised"});
    if (credentials_) {
      Append(worker.argv, {"--address", "auto", "--tls-ca", credentials_->certificate(),
                           "--token-file", credentials_->worker_token()});
    } else {
      worker.argv.emplace_back("--private");
    }
    // Allowing programs is safe, since only this user can submit jobs, and they run as this user.
    Append(worker.argv, {"--allow-programs", "--program-user", absl::StrCat(geteuid())});
    Append(worker.argv, slots);
    DSV_RETURN_IF_ERROR(Launch(worker));
    workers_.push_back(std::move(worker));
  }
  for (Daemon& worker : workers_) DSV_RETURN_IF_ERROR(AwaitReady(worker));
  return absl::OkStatus();
}

absl::Status LocalCluster::Supervise() {
  // A coordinator that keeps dying is not fatal: training continues without it, and the likely
  // cause is a problem with the run's disk.
  if (coordinator_.recent_deaths <= kMaxRecentDeaths) {
    if (const absl::Status revived = Revive(coordinator_); !revived.ok()) {
      coordinator_.recent_deaths = kMaxRecentDeaths + 1;
      PrintNotice(absl::StrCat("warning: ", revived.message(), "\nIt will be started again once ",
                               folder_.string(), " can be written. Meanwhile the ranks go on."));
    }
  } else if (rpc::MonotonicNow() > coordinator_.start_time + kRetryPause) {
    coordinator_.start_time = rpc::MonotonicNow();
    if (!coordinator_.process->Poll()) {
      coordinator_.recent_deaths = 0;
    } else if (CheckWritable(folder_).ok()) {
      Launch(coordinator_).IgnoreError();
    }
  }
  for (Daemon& worker : workers_) {
    const std::optional<ExitStatus> exit = worker.process->Poll();
    if (credentials_ && exit && exit->ok()) return Interrupted();
    if (exit) DSV_RETURN_IF_ERROR(Revive(worker));
  }
  return absl::OkStatus();
}

void LocalCluster::RetireWorkers() {
  for (Daemon& worker : workers_) worker.process->Signal(SIGTERM);
  for (Daemon& worker : workers_) {
    while (InterruptCount() < 2 && !worker.process->WaitFor(kPollInterval)) {
    }
  }
}

absl::Status LocalCluster::Launch(Daemon& daemon) {
  const fs::path address_file = FileOf(daemon, ".json");
  unlink(address_file.c_str());
  DSV_ASSIGN_OR_RETURN(const UniqueFd log,
                       OpenFile(FileOf(daemon, ".log"), O_WRONLY | O_CREAT | O_APPEND, 0600));
  SpawnOptions command{.argv = daemon.argv,
                       .descriptors = {{STDOUT_FILENO, log.get()}, {STDERR_FILENO, log.get()}}};
  command.argv.insert(command.argv.end(), {"--address-file", address_file.string()});
  DSV_ASSIGN_OR_RETURN(daemon.process, Subprocess::Spawn(command));
  daemon.start_time = rpc::MonotonicNow();
  return absl::OkStatus();
}

absl::Status LocalCluster::AwaitReady(Daemon& daemon) {
  while (access(FileOf(daemon, ".json").c_str(), F_OK) != 0) {
    if (InterruptCount() > 0) return Interrupted();
    // NFS caches that a file is missing until its folder is opened again.
    OpenFile(folder_, O_RDONLY).IgnoreError();
    if (rpc::MonotonicNow() > daemon.start_time + kStartLimit) daemon.process->Signal(SIGKILL);
    if (daemon.process->WaitFor(kPollInterval)) return DeathOf(daemon);
  }
  return absl::OkStatus();
}

absl::Status LocalCluster::Revive(Daemon& daemon) {
  const std::optional<ExitStatus> exit = daemon.process->Poll();
  if (!exit) return absl::OkStatus();
  if (rpc::MonotonicNow() > daemon.start_time + kRecent) daemon.recent_deaths = 0;
  if (++daemon.recent_deaths > kMaxRecentDeaths) return DeathOf(daemon);
  PrintNotice(absl::StrCat("warning: ", daemon.name, " ", exit->ToString(), "; starting it again"));
  return Launch(daemon);
}

absl::Status LocalCluster::DeathOf(Daemon& daemon) const {
  const fs::path log = FileOf(daemon, ".log");
  const ExitStatus exit = daemon.process->Wait();
  return {exit.code == 2 ? absl::StatusCode::kInvalidArgument : absl::StatusCode::kInternal,
          absl::StrCat(daemon.name, " ", exit.ToString(), "; ", log.string(), " ends:\n",
                       LastLines(log))};
}

fs::path LocalCluster::FileOf(const Daemon& daemon, const std::string& extension) const {
  return folder_ / (daemon.name + extension);
}

}  // namespace dsv::client
