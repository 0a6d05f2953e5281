#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "common/rpc/endpoint.h"

namespace grpc {
class Channel;
}

namespace dsv::rpc {

// The largest message that either end accepts.
inline constexpr int kMaxMessageBytes = 16 << 20;

// How often either end pings an idle connection. The server admits pings twice as often, since it
// would otherwise close the connection for `too_many_pings`.
inline constexpr int kKeepaliveMilliseconds = 10'000;

struct ChannelOptions {
  std::string address = kDefaultCoordinatorAddress;
  std::string token;       // Sent with every call.
  std::string token_file;  // Holds the token; it takes precedence.
  std::string tls_ca;      // PEM file of the roots to trust; empty trusts the system's.
  std::string tls_cert;    // PEM files of a client certificate and its key.
  std::string tls_key;
  bool insecure = false;  // Allows plain text beyond this machine.
};

// Returns a channel to a coordinator, which connects on first use. It uses TLS if a TLS file is
// named, or if the address is not loopback and `insecure` is not set.
absl::StatusOr<std::shared_ptr<grpc::Channel>> OpenChannel(const ChannelOptions& options);

}  // namespace dsv::rpc
