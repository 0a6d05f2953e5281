#include "common/rpc/listener.h"

#include "absl/strings/substitute.h"
#include "common/system/status_macros.h"

namespace dsv::rpc {

absl::StatusOr<Listener> CheckListener(const std::string& address, const ListenerSecurity& security,
                                       const std::string& flag_prefix) {
  Listener listener{.security = security};
  DSV_ASSIGN_OR_RETURN(listener.endpoint, ParseEndpoint(address));
  if (security.tls_cert.empty() != security.tls_key.empty() ||
      (!security.tls_client_ca.empty() && !listener.tls())) {
    return Invalid(absl::Substitute("TLS needs both $0tls-cert and $0tls-key", flag_prefix));
  }
  for (const std::string& path : {security.tls_cert, security.tls_key, security.tls_client_ca}) {
    DSV_RETURN_IF_ERROR(ReadCredentialFile(path).status());
  }
  if (!security.tokens_file.empty()) {
    DSV_ASSIGN_OR_RETURN(listener.tokens, Tokens::Load(security.tokens_file));
  }
  if (security.owner_only && !IsLoopback(listener.endpoint.host)) {
    return Invalid(address,
                   " can be reached from other machines, but a private cluster listens "
                   "only on loopback; see docs/operations.md for a shared one");
  }
  const bool guarded = listener.tls() && listener.tokens.required();
  if (!guarded && !security.insecure && !IsLoopback(listener.endpoint.host)) {
    return Invalid(
        absl::Substitute("$1 can be reached from other machines, so it needs $0tls-cert, "
                         "$0tls-key and $0tokens-file; $0insecure waives that",
                         flag_prefix, address));
  }
  // Without tokens or client certificates, accept only connections from our own Unix user.
  listener.security.owner_only |=
      !listener.tokens.required() && security.tls_client_ca.empty() && !security.insecure;
  return listener;
}

}  // namespace dsv::rpc
