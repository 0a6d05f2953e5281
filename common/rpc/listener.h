#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "common/rpc/endpoint.h"
#include "common/rpc/tokens.h"

namespace dsv::rpc {

// What protects a listening socket. All are paths, and any may be empty.
struct ListenerSecurity {
  std::string tokens_file;
  std::string tls_cert;
  std::string tls_key;
  std::string tls_client_ca;  // Clients must show a certificate that this signed.
  bool insecure = false;      // Allows an address beyond loopback without TLS or tokens.
  bool owner_only = false;    // Admits only the user of this machine who started the server.
};

// An address that is safe to listen on, with what protects it.
struct Listener {
  Endpoint endpoint;
  ListenerSecurity security;
  Tokens tokens;

  bool tls() const { return !security.tls_cert.empty(); }
};

// Refuses an address beyond loopback that lacks TLS or tokens, unless `security.insecure` is set.
// A listener that asks for neither a token nor a certificate admits only its owner, unless that is
// set. Errors name the flags, each of which starts with `flag_prefix`.
absl::StatusOr<Listener> CheckListener(const std::string& address, const ListenerSecurity& security,
                                       const std::string& flag_prefix = "--");

}  // namespace dsv::rpc
