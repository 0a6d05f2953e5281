// This machine's network interfaces.

#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "common/rpc/endpoint.h"

namespace dsv::rpc {

// The name of the interface that has `address`, such as "eth0".
absl::StatusOr<std::string> InterfaceOf(const std::string& address);

// The address from which this machine would reach `peer`. Nothing is sent.
absl::StatusOr<std::string> AddressTowards(const Endpoint& peer);

// An address at which others may reach this machine: that of its host name, or else of its first
// interface. Loopback only if it has no other.
std::string OwnAddress();

}  // namespace dsv::rpc
