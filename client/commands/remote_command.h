#pragma once

#include "client/commands/command.h"
#include "client/job_client.h"

namespace dsv::client {

// A command that talks to a coordinator. It adds the options that say how to reach it, and --json.
class RemoteCommand : public Command {
 public:
  Usage Describe() final;
  absl::Status Run() final;

 protected:
  virtual Usage DescribeOwn() = 0;
  virtual absl::Status RunWith(JobClient& client) = 0;

  bool json() const { return json_; }

 private:
  rpc::ChannelOptions channel_;
  bool json_ = false;
};

// The options that say how to reach a coordinator.
std::vector<Parameter> ConnectionParameters(rpc::ChannelOptions& channel);

// Adds the token in DSV_TOKEN, which has no option because other users can read a command line.
absl::StatusOr<std::unique_ptr<JobClient>> Connect(rpc::ChannelOptions channel);

}  // namespace dsv::client
