#pragma once

#include <absl/status/status.h>

#include <filesystem>
#include <string>

namespace dsv::client {

// What a cluster on several machines needs to admit only its owner: a certificate that signs
// itself, and a token for each role. They lie in a folder that only the owner can read.
struct Credentials {
  std::filesystem::path folder;

  std::filesystem::path certificate() const { return folder / "certificate.pem"; }
  std::filesystem::path key() const { return folder / "key.pem"; }
  std::filesystem::path tokens() const { return folder / "tokens"; }
  std::filesystem::path submitter_token() const { return folder / "submitter-token"; }
  std::filesystem::path worker_token() const { return folder / "worker-token"; }

  // Replaces any that are there. The certificate is for the IP address `host`, and for loopback.
  absl::Status Create(const std::string& host) const;
};

}  // namespace dsv::client
