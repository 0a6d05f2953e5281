#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace dsv::rpc {

// A submitter may also do what a viewer may. A worker may only speak the worker protocol.
enum class Role { kViewer, kSubmitter, kWorker };

// The bearer tokens that a server accepts. No error that it returns quotes a token.
class Tokens {
 public:
  // Admits everybody.
  Tokens() = default;

  // Reads lines of "ROLE TOKEN". Empty lines and lines that start with '#' are skipped.
  static absl::StatusOr<Tokens> Parse(const std::string& text);

  bool required() const { return !grants_.empty(); }

  // Checks an Authorization header: "Bearer TOKEN", or "Basic ..." with the token as the password,
  // which is how a browser sends one. Fails with UNAUTHENTICATED or PERMISSION_DENIED.
  absl::Status Authorize(std::string_view header, Role needed) const;

 private:
  struct Grant {
    Role role;
    std::string digest;  // Comparing digests tells a caller nothing by its timing.
  };
  std::vector<Grant> grants_;
};

// Whether `token` can travel in a header: printable ASCII with no spaces.
bool IsWellFormedToken(std::string_view token);

// Returns the contents of a token, certificate or key file, or "" if `path` is empty.
absl::StatusOr<std::string> ReadCredentialFile(const std::string& path);

}  // namespace dsv::rpc
