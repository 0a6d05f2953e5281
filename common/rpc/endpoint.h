#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace dsv::rpc {

inline constexpr char kDefaultCoordinatorAddress[] = "127.0.0.1:7470";

struct Endpoint {
  std::string host;  // A name or an IP address, without brackets.
  int port = 0;      // 0 asks a server to pick a free one.

  // "host:port", with brackets around an IPv6 address.
  std::string ToString() const;
};

// Reads what Endpoint::ToString writes.
absl::StatusOr<Endpoint> ParseEndpoint(const std::string& text);

// Whether traffic to `host` stays on this machine. The only host name that counts is "localhost".
bool IsLoopback(const std::string& host);

}  // namespace dsv::rpc
