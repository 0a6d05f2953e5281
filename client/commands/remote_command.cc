#include "client/commands/remote_command.h"

#include <absl/strings/str_cat.h>

#include <cstdlib>

#include "client/follow.h"
#include "common/system/status_macros.h"

namespace dsv::client {
namespace {

absl::Status WithAdvice(const absl::Status& status) {
  const char* advice = nullptr;
  if (absl::IsUnavailable(status)) {
    advice =
        "Start one with `dsv up`, or name another with --coordinator or DSV_COORDINATOR.\n"
        "One that uses TLS may need --tls-ca, and a remote one that does not needs --insecure.";
  } else if (absl::IsUnauthenticated(status)) {
    advice = "Give a token with --token-file or DSV_TOKEN.";
  }
  if (advice == nullptr) return status;
  return {status.code(), absl::StrCat(status.message(), "\n", advice)};
}

}  // namespace

Usage RemoteCommand::Describe() {
  Usage usage = DescribeOwn();
  usage.parameters.push_back({"--json", &json_, "", "Print JSON"});
  for (const Parameter& parameter : ConnectionParameters(channel_)) {
    usage.parameters.push_back(parameter);
  }
  return usage;
}

absl::Status RemoteCommand::Run() {
  DSV_ASSIGN_OR_RETURN(const auto client, Connect(channel_));
  return WithAdvice(RunWith(*client));
}

std::vector<Parameter> ConnectionParameters(rpc::ChannelOptions& channel) {
  return {
      {"--coordinator", &channel.address, "HOST:PORT",
       "Its address; with a standby, both: A:7470,B:7470", false, "DSV_COORDINATOR"},
      {"--token-file", &channel.token_file, "FILE", "Holds the access token; or set DSV_TOKEN",
       false, "DSV_TOKEN_FILE"},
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
  return JobClient::Create(
      {.channel = std::move(channel), .on_connection_change = ReportConnectionChange});
}

}  // namespace dsv::client
