#pragma once

#include <absl/status/status.h>

#include <filesystem>
#include <string>

namespace dsv::client {

// A self-signed certificate and one token per role, which restrict a multi-machine cluster to its
// owner. They are stored in a folder that only the owner can read.
struct Credentials {
  std::filesystem::path folder;

  std::filesystem::path certificate() const { return folder / "certificate.pem"; }
  std::filesystem::path key() const { return folder / "key.pem"; }
  std::filesystem::path tokens() const { return folder / "tokens"; }
  std::filesystem::path submitter_token() const { return folder / "submitter-token"; }
  std::filesystem::path worker_token() const { return folder / "worker-token"; }

  // Overwrites any existing credentials. The certificate covers the IP address `host` and loopback.
  absl::Status Create(const std::string& host) const;
};

}  // namespace dsv::client
