#include "common/rpc/tokens.h"

#include <openssl/sha.h>

#include <algorithm>
#include <array>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "common/system/files.h"

namespace dsv::rpc {
namespace {

constexpr size_t kMinTokenLength = 16;
constexpr size_t kMaxCredentialBytes = 16 << 20;
constexpr std::array<const char*, 3> kRoleNames = {"viewer", "submitter", "worker"};

std::string Digest(const std::string& token) {
  std::string digest(SHA256_DIGEST_LENGTH, '\0');
  SHA256(reinterpret_cast<const unsigned char*>(token.data()), token.size(),
         reinterpret_cast<unsigned char*>(digest.data()));
  return digest;
}

std::string TokenIn(const std::string& header) {
  const std::pair<std::string, std::string> parts = absl::StrSplit(header, absl::MaxSplits(' ', 1));
  if (absl::EqualsIgnoreCase(parts.first, "Bearer")) return parts.second;
  std::string login;
  if (absl::EqualsIgnoreCase(parts.first, "Basic") && absl::Base64Unescape(parts.second, &login)) {
    return login.substr(login.find(':') + 1);
  }
  return "";
}

}  // namespace

absl::StatusOr<Tokens> Tokens::Parse(const std::string& text) {
  Tokens tokens;
  int number = 0;
  for (const absl::string_view line : absl::StrSplit(text, '\n')) {
    ++number;
    const std::vector<std::string> words =
        absl::StrSplit(line, absl::ByAnyChar(" \t\r"), absl::SkipEmpty());
    if (words.empty() || words[0].starts_with('#')) continue;
    const auto role = std::find(kRoleNames.begin(), kRoleNames.end(), words[0]);
    if (words.size() != 2 || role == kRoleNames.end()) {
      return absl::InvalidArgumentError(absl::StrCat(
          "line ", number, " is not 'ROLE TOKEN'; the roles are viewer, submitter and worker"));
    }
    if (words[1].size() < kMinTokenLength || !IsWellFormedToken(words[1])) {
      return absl::InvalidArgumentError(
          absl::StrCat("the token on line ", number, " must be at least ", kMinTokenLength,
                       " printable ASCII characters; `openssl rand -hex 32` makes one"));
    }
    tokens.grants_.push_back({static_cast<Role>(role - kRoleNames.begin()), Digest(words[1])});
  }
  if (!tokens.required()) return absl::InvalidArgumentError("there is no token in it");
  return tokens;
}

absl::Status Tokens::Authorize(std::string_view header, Role needed) const {
  if (!required()) return absl::OkStatus();
  const std::string digest = Digest(TokenIn(std::string(header)));
  bool known = false;
  for (const Grant& grant : grants_) {
    if (grant.digest != digest) continue;
    if (grant.role == needed || (grant.role == Role::kSubmitter && needed == Role::kViewer)) {
      return absl::OkStatus();
    }
    known = true;
  }
  if (known) {
    return absl::PermissionDeniedError(
        absl::StrCat("this needs a ", kRoleNames.at(static_cast<size_t>(needed)), " token"));
  }
  return absl::UnauthenticatedError(header.empty() ? "this server needs a token"
                                                   : "this server does not know that token");
}

bool IsWellFormedToken(std::string_view token) {
  return std::all_of(token.begin(), token.end(), absl::ascii_isgraph);
}

absl::StatusOr<std::string> ReadCredentialFile(const std::string& path) {
  if (path.empty()) return "";
  absl::StatusOr<std::string> contents = ReadFile(path, kMaxCredentialBytes);
  if (!contents.ok()) return absl::InvalidArgumentError(contents.status().message());
  if (contents->empty()) return absl::InvalidArgumentError(absl::StrCat(path, " is empty"));
  return contents;
}

}  // namespace dsv::rpc
