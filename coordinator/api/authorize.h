#pragma once

#include <grpcpp/server_context.h>

#include "common/rpc/listener.h"

namespace dsv::coordinator {

// Checks the token that came with a call, and on a private listener who sent it.
absl::Status Authorize(const rpc::Listener& listener, const grpc::ServerContextBase& call,
                       rpc::Role needed);

}  // namespace dsv::coordinator
