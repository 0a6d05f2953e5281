#pragma once

#include <absl/status/status.h>

#include "client/commands/command.h"
#include "client/job_client.h"
#include "dsv/v1/job_spec.pb.h"

// Parameters that several commands take.
#include <map>

namespace dsv::client {

// The options that say how to reach a coordinator.
std::vector<Parameter> ConnectionParameters(rpc::ChannelOptions& channel);

// Connects with the token in DSV_TOKEN. It has no option, since other users can read command lines.
absl::StatusOr<std::unique_ptr<JobClient>> Connect(rpc::ChannelOptions channel);

// Options that override the keys of a job file.
class JobOverrides {
 public:
  void AddParameters(Command& command);
  // Relative paths start from the working folder.
  absl::Status Apply(v1::JobSpec& spec) const;
  // Applies only the options that remove a key, as `--set KEY=` does. It leaves errors to Apply.
  void ApplyRemovals(v1::JobSpec& spec) const;

 private:
  std::string output_;
  std::map<std::string, std::string> values_;  // By job key; empty if its option is absent.
  std::vector<std::string> assignments_;
};

}  // namespace dsv::client
