#include "coordinator/api/authorize.h"

#include "absl/strings/str_replace.h"
#include "common/rpc/socket_owner.h"
#include "common/system/status_macros.h"

namespace dsv::coordinator {

absl::Status Authorize(const rpc::Listener& listener, const grpc::ServerContextBase& call,
                       rpc::Role needed) {
  if (listener.security.owner_only) {
    // As in "ipv4:127.0.0.1:40000" or "ipv6:%5B::1%5D:40000".
    const std::string peer = absl::StrReplaceAll(call.peer(), {{"%5B", "["}, {"%5D", "]"}});
    const rpc::Endpoint client =
        rpc::ParseEndpoint(peer.substr(peer.find(':') + 1)).value_or(rpc::Endpoint());
    DSV_RETURN_IF_ERROR(rpc::CheckClientIsOurs(client, listener.endpoint.port));
  }
  const auto& metadata = call.client_metadata();
  const auto header = metadata.find("authorization");
  if (header == metadata.end()) return listener.tokens.Authorize("", needed);
  return listener.tokens.Authorize({header->second.data(), header->second.size()}, needed);
}

}  // namespace dsv::coordinator
