#include "coordinator/api/authorize.h"

#include <pwd.h>
#include <unistd.h>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "common/rpc/socket_owner.h"
#include "common/system/status_macros.h"

namespace dsv::coordinator {
namespace {

const std::string& OwnUserName() {
  static const std::string name = [] {
    const passwd* const entry = getpwuid(geteuid());
    return entry != nullptr ? entry->pw_name : absl::StrCat("uid-", geteuid());
  }();
  return name;
}

}  // namespace

absl::StatusOr<rpc::User> Authorize(const rpc::Listener& listener,
                                    const grpc::ServerContextBase& call, rpc::Role needed) {
  if (listener.security.owner_only) {
    // gRPC gives the peer as "ipv4:127.0.0.1:40000" or "ipv6:%5B::1%5D:40000".
    const std::string peer = absl::StrReplaceAll(call.peer(), {{"%5B", "["}, {"%5D", "]"}});
    const rpc::Endpoint client =
        rpc::ParseEndpoint(peer.substr(peer.find(':') + 1)).value_or(rpc::Endpoint());
    DSV_RETURN_IF_ERROR(rpc::CheckClientIsOurs(client, listener.endpoint.port));
    if (!listener.tokens.required()) return rpc::User{.name = OwnUserName()};
  }
  const auto& metadata = call.client_metadata();
  const auto header = metadata.find("authorization");
  if (header == metadata.end()) return listener.tokens.Authorize("", needed);
  return listener.tokens.Authorize({header->second.data(), header->second.size()}, needed);
}

}  // namespace dsv::coordinator
