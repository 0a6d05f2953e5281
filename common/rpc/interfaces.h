
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "common/rpc/endpoint.h"

namespace dsv::rpc {

// The name of the interface that has `address`, such as "eth0".
absl::StatusOr<std::string> InterfaceOf(const std::string& address);

// The address from which this machine would reach `peer`. Nothing is sent.
absl::StatusOr<std::string> AddressTowards(const Endpoint& peer);

// Returns an address at which other machines may reach this one: the host name's address, or else
// the first interface's. It returns a loopback address only if there is no other.
std::string OwnAddress();

}  // namespace dsv::rpc
