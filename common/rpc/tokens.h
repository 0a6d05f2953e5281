#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace dsv::rpc {

// Each of the first three roles includes those before it. A worker may only speak the worker
// protocol.
enum class Role { kViewer, kSubmitter, kAdmin, kWorker };

// The person who makes a call. The defaults describe any caller of a server that has no tokens.
struct User {
  std::string name;  // Empty if the server cannot tell.
  bool admin = true;
  std::optional<int> max_gpus;
  std::optional<int> max_priority;
};

// The bearer tokens that a server accepts. No error that it returns quotes a token.
class Tokens {
 public:
  struct Grant {
    Role role;
    std::string digest;  // Comparing digests keeps the comparison's timing from leaking the token.
    User user;
  };

  // Admits everybody.
  Tokens() = default;

  // Reads lines of "ROLE TOKEN [user=NAME] [max_gpus=N] [max_priority=N]", which
  // docs/operations.md describes. It skips empty lines and comments, which start with '#'.
  static absl::StatusOr<Tokens> Parse(const std::string& text);
  // Parses a file, and makes sure that the machine's other users can neither change nor read it.
  static absl::StatusOr<Tokens> Load(const std::string& path);

  bool required() const { return !grants_.empty(); }
  const std::vector<Grant>& grants() const { return grants_; }

  // Checks an Authorization header: "Bearer TOKEN", or "Basic ..." with the token as the password,
  // which is how a browser sends one. Fails with UNAUTHENTICATED or PERMISSION_DENIED.
  absl::StatusOr<User> Authorize(std::string_view header, Role needed) const;

 private:
  std::vector<Grant> grants_;
};

std::string Sha256(const std::string& bytes);

// Whether `token` is valid in an HTTP header: printable ASCII with no spaces.
bool IsWellFormedToken(std::string_view token);

// Returns the contents of a token, certificate or key file, or "" if `path` is empty. It refuses a
// file that every user may write.
absl::StatusOr<std::string> ReadCredentialFile(const std::string& path);

}  // namespace dsv::rpc
