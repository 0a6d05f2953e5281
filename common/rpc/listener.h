#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "common/rpc/endpoint.h"
#include "common/rpc/tokens.h"

namespace dsv::rpc {

// The security settings of a listening socket. The strings are paths, and any may be empty.
struct ListenerSecurity {
  std::string tokens_file;
  std::string tls_cert;
  std::string tls_key;
  std::string tls_client_ca;  // Clients must present a certificate that this CA signed.
  bool insecure = false;      // Allows an address beyond loopback without TLS or tokens.
  bool owner_only = false;    // Admits only the user of this machine who started the server.
};

// A listening address and its security settings, which CheckListener has accepted.
struct Listener {
  Endpoint endpoint;
  ListenerSecurity security;
  Tokens tokens;

  bool tls() const { return !security.tls_cert.empty(); }
};

// Refuses a non-loopback address that lacks TLS or tokens. A listener that requires neither a token
// nor a certificate admits only its owner. `security.insecure` turns off both rules. Errors name
// the flags, each of which starts with `flag_prefix`.
absl::StatusOr<Listener> CheckListener(const std::string& address, const ListenerSecurity& security,
                                       const std::string& flag_prefix = "--");

}  // namespace dsv::rpc
