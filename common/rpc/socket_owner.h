// Asks the kernel which user is at the other end of a local TCP connection. A server can then admit
// only its own user, with any client and without a shared secret. Root is always admitted.

#pragma once

#include "absl/status/status.h"
#include "common/rpc/endpoint.h"

namespace dsv::rpc {

// PERMISSION_DENIED unless this user owns the connection from `client` to `server_port`.
absl::Status CheckClientIsOurs(const Endpoint& client, int server_port);

// PERMISSION_DENIED unless every connection that `server` has accepted is this user's.
absl::Status CheckServerIsOurs(const Endpoint& server);

}  // namespace dsv::rpc
