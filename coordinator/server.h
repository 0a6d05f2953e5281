#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "common/rpc/listener.h"
#include "coordinator/cluster/cluster.h"

namespace dsv::coordinator {

struct ServerOptions {
  std::string state_folder;
  std::string database_url;  // A PostgreSQL URL, or empty for SQLite in the state folder.
  std::string runs_folder;   // Empty: "runs" in the state folder, or else in the first root.
  std::string address = rpc::kDefaultCoordinatorAddress;
  std::string http_address = "127.0.0.1:7471";
  std::string address_file;
  rpc::ListenerSecurity security;  // This applies to both listeners.
  std::vector<std::string> roots;
  ClusterOptions cluster;   // RunServer sets its `runs_folder` and `max_gpus`.
  bool supervised = false;  // If set, only SIGINT stops the coordinator.
};

// Runs a coordinator until a signal ends it or SQLite fails. Running jobs continue without it. Call
// rpc::PrepareServerProcess first.
absl::Status RunServer(const ServerOptions& options);

// Moves the state folder's database to PostgreSQL.
absl::Status RunMove(const ServerOptions& options);

}  // namespace dsv::coordinator
