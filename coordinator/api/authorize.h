#pragma once

#include <grpcpp/server_context.h>

#include "common/rpc/listener.h"

namespace dsv::coordinator {

// Returns the user who made a call. It checks the call's token, and on an owner-only listener it
// also asks the kernel which user owns the connection.
absl::StatusOr<rpc::User> Authorize(const rpc::Listener& listener,
                                    const grpc::ServerContextBase& call, rpc::Role needed);

}  // namespace dsv::coordinator
