// Who is at the other end of a TCP connection within this machine, as the kernel tells it. That
// lets a server admit only its own user, whatever client they use, with no secret to hand round.
// Root counts as every user.

#pragma once

#include "absl/status/status.h"
#include "common/rpc/endpoint.h"

namespace dsv::rpc {

// PERMISSION_DENIED unless this user has the open connection from `client` to `server_port`.
absl::Status CheckClientIsOurs(const Endpoint& client, int server_port);

// PERMISSION_DENIED unless every connection that `server` has accepted is this user's.
absl::Status CheckServerIsOurs(const Endpoint& server);

}  // namespace dsv::rpc
