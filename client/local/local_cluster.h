#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "client/local/credentials.h"
#include "client/local/slurm_allocation.h"
#include "common/rpc/channel.h"
#include "common/system/files.h"
#include "common/system/subprocess.h"
#include "dsv/v1/scheduling_spec.pb.h"

namespace dsv::client {

struct LocalDevices {
  // The number of GPUs, or 0 for CPUs. Workers share GPUs if there are too few.
  int gpus = 0;
  int workers = 1;  // The number of ranks. If each has its own GPU, one daemon runs them all.
  int threads = 1;  // For each worker on CPUs.
  // The number of nodes of a Slurm allocation, each with a daemon; 0 means this machine alone.
  int nodes = 0;
  std::vector<SlurmNode> allocation;

  v1::DeviceKind kind() const { return gpus > 0 ? v1::DEVICE_KIND_GPU : v1::DEVICE_KIND_CPU; }
  // "2 workers on CPUs, with 1 thread a worker".
  std::string ToString() const;
};

// Chooses GPUs if there are any, unless `wanted` says otherwise. If `workers` is unset, there is
// one worker per GPU, or a single worker on CPUs.
absl::StatusOr<LocalDevices> ChooseDevices(v1::DeviceKind wanted, std::optional<int64_t> workers);

// Like ChooseDevices, for the Slurm allocation that this process runs in. By default there is one
// rank per GPU in the allocation, or one per node on CPUs.
absl::StatusOr<LocalDevices> ChooseSlurmDevices(v1::DeviceKind wanted,
                                                std::optional<int64_t> ranks);

// Runs a coordinator and workers as child processes, which die with this process. Their state and
// logs are in one folder, so a cluster restarted there finds its jobs. Only this user can connect.
// Not thread-safe.
class LocalCluster {
 public:
  struct Options {
    std::filesystem::path folder;
    std::string listen = "127.0.0.1:0";
    std::string http_listen = "127.0.0.1:0";
    // Whether workers on a Slurm allocation's other nodes must reach the coordinator.
    bool slurm = false;
    bool forget_ended_jobs = false;
  };

  // Returns once the coordinator listens. FAILED_PRECONDITION if the folder is in use.
  static absl::StatusOr<std::unique_ptr<LocalCluster>> Start(const Options& options);

  // Stops everything at once, with no checkpoint.
  ~LocalCluster();

  // Returns once all workers have registered with the coordinator.
  absl::Status StartWorkers(const LocalDevices& devices);

  // Call this often. It restarts daemons that have died, and fails if one keeps dying. Under Slurm
  // it returns CANCELLED once a worker has been told to exit, which is how a preemption begins.
  absl::Status Supervise();

  // Tells the workers to checkpoint their jobs and exit. A second interrupt ends the wait early.
  void RetireWorkers();

  const std::string& address() const { return address_; }
  rpc::ChannelOptions channel() const;  // How the cluster's owner connects to it.
  const std::string& dashboard() const { return dashboard_; }

 private:
  struct Daemon {
    std::string name;  // Its log and its address file are named after this.
    std::vector<std::string> argv;
    std::unique_ptr<Subprocess> process;
    int recent_deaths = 0;
    absl::Time start_time;
  };

  LocalCluster(std::filesystem::path folder, UniqueFd lock);
  absl::Status StartCoordinator(const Options& options);
  absl::Status Launch(Daemon& daemon);
  absl::Status AwaitReady(Daemon& daemon);
  absl::Status Revive(Daemon& daemon);
  absl::Status DeathOf(Daemon& daemon) const;
  std::filesystem::path FileOf(const Daemon& daemon, const std::string& extension) const;

  const std::filesystem::path folder_;
  const UniqueFd lock_;
  std::optional<Credentials> credentials_;  // Set only under Slurm.
  Daemon coordinator_;
  std::vector<Daemon> workers_;
  std::string address_;
  std::string dashboard_;
};

}  // namespace dsv::client
