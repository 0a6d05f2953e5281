#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/rpc/endpoint.h"

namespace grpc {
class Channel;
}

namespace dsv::rpc {

// The largest message that either end accepts.
inline constexpr int kMaxMessageBytes = 16 << 20;

// How often either end pings an idle connection. The server allows pings at twice the faster of
// these two rates, since it would otherwise close the connection with `too_many_pings`.
inline constexpr int kKeepaliveMilliseconds = 10'000;
inline constexpr int kImpatientMilliseconds = 2'000;

struct ChannelOptions {
  // HOST:PORT, or a comma-separated list of the leader's and standbys' addresses in any order.
  std::string address = kDefaultCoordinatorAddress;
  std::string token;       // Sent with every call.
  std::string token_file;  // A file that holds the token. It overrides `token`.
  std::string tls_ca;      // PEM file of the roots to trust; empty trusts the system's.
  std::string tls_cert;    // PEM files of a client certificate and its key.
  std::string tls_key;
  bool insecure = false;   // Allows unencrypted connections to other machines.
  bool impatient = false;  // Gives up on an unresponsive coordinator within seconds.
};

// Returns one copy of the options for each address in the list.
std::vector<ChannelOptions> SplitByAddress(const ChannelOptions& options);

// Returns a channel to one coordinator, which connects on first use. It uses TLS if a TLS file is
// named, or if the address is not loopback and `insecure` is not set.
absl::StatusOr<std::shared_ptr<grpc::Channel>> OpenChannel(const ChannelOptions& options);

}  // namespace dsv::rpc
