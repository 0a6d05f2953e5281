#pragma once

#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "common/rpc/channel.h"
#include "common/rpc/listener.h"
#include "worker/daemon/ranks/rank.h"
#include "worker/daemon/slots.h"

namespace dsv::daemon {

struct DaemonOptions {
  std::string worker_id;  // Defaults to the host name.
  rpc::ChannelOptions coordinator;
  std::string device = "auto";  // Or "cpu" or "gpu".
  bool trainer_has_cuda = false;
  SlotOptions slots;
  RankOptions ranks;  // An empty trainer path or address gets its default.
  std::string http_address = "127.0.0.1:7472";
  rpc::ListenerSecurity http_security;
  std::string address_file;
  bool supervised = false;   // If set, a second SIGTERM does not kill the ranks.
  std::string program_user;  // See ChooseProgramAccount.
};

// Runs a worker until a signal ends it. Call rpc::PrepareServerProcess first.
absl::Status RunDaemon(DaemonOptions options);

}  // namespace dsv::daemon
