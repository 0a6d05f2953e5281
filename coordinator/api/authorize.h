#pragma once

#include <grpcpp/server_context.h>

#include "common/rpc/tokens.h"

namespace dsv::coordinator {

// Checks the token that came with a call.
inline absl::Status Authorize(const rpc::Tokens& tokens, const grpc::ServerContextBase& call,
                              rpc::Role needed) {
  const auto& metadata = call.client_metadata();
  const auto header = metadata.find("authorization");
  if (header == metadata.end()) return tokens.Authorize("", needed);
  return tokens.Authorize({header->second.data(), header->second.size()}, needed);
}

}  // namespace dsv::coordinator
