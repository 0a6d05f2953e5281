#include "client/commands/parameters.h"

#include <absl/strings/str_cat.h>

#include "client/console.h"
#include "common/job/job_key.h"
#include "common/job/job_spec.h"
#include "common/system/status_macros.h"

#include <cstdlib>

namespace dsv::client {

std::vector<Parameter> ConnectionParameters(rpc::ChannelOptions& channel) {
  return {
      {"--coordinator", &channel.address, "HOST:PORT",
       "The coordinator's address; with a standby, give both: A:7470,B:7470", false,
       "DSV_COORDINATOR"},
      {"--token-file", &channel.token_file, "FILE",
       "A file that holds the access token; or set DSV_TOKEN", false, "DSV_TOKEN_FILE"},
      {"--tls-ca", &channel.tls_ca, "FILE", "Certificates to trust instead of the system's", false,
       "DSV_TLS_CA"},
      {"--tls-cert", &channel.tls_cert, "FILE", "A client certificate", false, "DSV_TLS_CERT"},
      {"--tls-key", &channel.tls_key, "FILE", "That certificate's key", false, "DSV_TLS_KEY"},
      {"--insecure", &channel.insecure, "", "Use no TLS, even beyond this machine", false,
       "DSV_INSECURE"},
  };
}

absl::StatusOr<std::unique_ptr<JobClient>> Connect(rpc::ChannelOptions channel) {
  if (const char* token = std::getenv("DSV_TOKEN")) channel.token = token;
  const auto report = [](const absl::Status& status) {
    PrintNotice(status.ok() ? "The coordinator is back."
                            : absl::StrCat("warning: ", status.message(), "; waiting for it"));
  };
  return JobClient::Create({.channel = std::move(channel), .on_connection_change = report});
}

void JobOverrides::AddParameters(Command& command) {
  command.parameters.insert(
      command.parameters.end(),
      {{"--out", &output_, "DIR", "The run's folder, for its metrics and checkpoints"},
       {"--steps", &values_["steps"], "N", "Optimiser steps to take"},
       {"--seed", &values_["seed"], "N", "Fixes initial weights, data order and noise"},
       {"--recipe", &values_["recipe"], "tune|distill|causal",
        "Fine-tune, distil or make causal, in DSV's Python training loop"},
       {"--attention", &values_["attention"], "dsv|dense",
        "How self-attention is computed (default: dsv)"},
       {"--device", &values_["scheduling.device"], "cpu|gpu",
        "What to train on (default: GPUs if there are any)"},
       {"--set", &assignments_, "KEY=VALUE", "Set any key of a job file; may be repeated"}});
}

void JobOverrides::ApplyRemovals(v1::JobSpec& spec) const {
  for (const std::string& assignment : assignments_) {
    const std::string value = assignment.substr(assignment.find('=') + 1);
    if (value.empty() || value == "[]") SetJobKey(assignment, "", spec).IgnoreError();
  }
}

absl::Status JobOverrides::Apply(v1::JobSpec& spec) const {
  for (const std::string& assignment : assignments_) {
    DSV_RETURN_IF_ERROR(SetJobKey(assignment, "", spec));
  }
  for (const auto& [key, value] : values_) {
    if (!value.empty()) DSV_RETURN_IF_ERROR(SetJobKey(absl::StrCat(key, "=", value), "", spec));
  }
  if (!output_.empty()) spec.set_output(ResolvePath(output_, "").string());
  return absl::OkStatus();
}

}  // namespace dsv::client
