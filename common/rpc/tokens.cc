#include "common/rpc/tokens.h"

#include <openssl/sha.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <map>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/system/files.h"
#include "common/system/log.h"
#include "common/system/status_macros.h"

namespace dsv::rpc {
namespace {

constexpr size_t kMinTokenLength = 16;
constexpr size_t kMaxCredentialBytes = 16 << 20;
constexpr size_t kMaxNameBytes = 64;
constexpr std::array<const char*, 4> kRoleNames = {"viewer", "submitter", "admin", "worker"};

std::string TokenIn(const std::string& header) {
  const std::pair<std::string, std::string> parts = absl::StrSplit(header, absl::MaxSplits(' ', 1));
  if (absl::EqualsIgnoreCase(parts.first, "Bearer")) return parts.second;
  std::string login;
  if (absl::EqualsIgnoreCase(parts.first, "Basic") && absl::Base64Unescape(parts.second, &login)) {
    return login.substr(login.find(':') + 1);
  }
  return "";
}

// Returns false unless `word` is a valid attribute that `user` does not have yet.
bool ReadAttribute(absl::string_view word, User& user) {
  if (absl::ConsumePrefix(&word, "user=")) {
    const bool first = std::exchange(user.name, std::string(word)).empty();
    return first && !word.empty() && word.size() <= kMaxNameBytes && IsWellFormedToken(user.name);
  }
  if (absl::ConsumePrefix(&word, "max_gpus=")) {
    return !user.max_gpus && absl::SimpleAtoi(word, &user.max_gpus.emplace()) &&
           *user.max_gpus >= 0;
  }
  return absl::ConsumePrefix(&word, "max_priority=") && !user.max_priority &&
         absl::SimpleAtoi(word, &user.max_priority.emplace());
}

absl::StatusOr<Tokens::Grant> ReadGrant(const std::vector<std::string>& words, int line) {
  const auto role = std::find(kRoleNames.begin(), kRoleNames.end(), words[0]);
  if (words.size() < 2 || role == kRoleNames.end()) {
    return Invalid("line ", line,
                   " is not 'ROLE TOKEN'; the roles are viewer, submitter, admin and worker");
  }
  if (words[1].size() < kMinTokenLength || !IsWellFormedToken(words[1]) ||
      words[1].starts_with("user=")) {
    return Invalid("the token on line ", line, " must follow the role, and be at least ",
                   kMinTokenLength,
                   " printable ASCII characters; `openssl rand -hex 32` makes one");
  }
  Tokens::Grant grant{static_cast<Role>(role - kRoleNames.begin()), Sha256(words[1])};
  for (size_t index = 2; index < words.size() && !words[index].starts_with('#'); ++index) {
    if (ReadAttribute(words[index], grant.user)) continue;
    return Invalid("word ", index + 1, " on line ", line,
                   " cannot be read; allowed after the token, once ", "each: user=NAME in at most ",
                   kMaxNameBytes, " ASCII characters, max_gpus=COUNT and max_priority=NUMBER");
  }
  if (grant.user.name.empty()) {
    grant.user.name = "token-" + absl::BytesToHexString(grant.digest.substr(0, 3));
  }
  return grant;
}

// Merges one line's limit into its user's limit. Returns false if two lines disagree.
bool MergeLimit(const std::optional<int>& stated, std::optional<int>& limit) {
  if (!limit) limit = stated;
  return !stated || stated == limit;
}

absl::Status SettleUsers(std::vector<Tokens::Grant>& grants) {
  std::map<std::string, User> limits;
  std::set<std::string> submitters;
  for (const auto& [role, digest, user] : grants) {
    if (!MergeLimit(user.max_gpus, limits[user.name].max_gpus) ||
        !MergeLimit(user.max_priority, limits[user.name].max_priority)) {
      return Invalid("two lines give one user different limits");
    }
    if (role == Role::kSubmitter || role == Role::kAdmin) submitters.insert(user.name);
  }
  const bool has_admin = std::ranges::count(grants, Role::kAdmin, &Tokens::Grant::role) > 0;
  for (auto& [role, digest, user] : grants) {
    // A cluster's only user is made its admin, since there are no other users to protect.
    if (role == Role::kSubmitter && submitters.size() == 1 && !has_admin) role = Role::kAdmin;
    user.admin = role == Role::kAdmin;
    user.max_gpus = limits[user.name].max_gpus;
    user.max_priority = limits[user.name].max_priority;
    // Cap the priority at the default, since a higher one would preempt other users' jobs.
    if (!user.admin && !user.max_priority) user.max_priority = 0;
  }
  return absl::OkStatus();
}

bool EveryoneCanRead(const std::string& path) {
  namespace fs = std::filesystem;
  std::error_code error;
  const auto allows = [&](const fs::path& entry, fs::perms wanted) {
    return (fs::status(entry, error).permissions() & wanted) != fs::perms::none;
  };
  const fs::path file = fs::canonical(path, error);
  bool readable = !error && allows(file, fs::perms::others_read);
  for (fs::path folder = file.parent_path(); readable && folder.has_relative_path();
       folder = folder.parent_path()) {
    readable = allows(folder, fs::perms::others_exec);
  }
  return readable;
}

}  // namespace

absl::StatusOr<Tokens> Tokens::Parse(const std::string& text) {
  Tokens tokens;
  std::map<std::string, std::string> user_of_digest;
  int number = 0;
  for (const absl::string_view line :
       absl::StrSplit(absl::StripPrefix(text, "\xEF\xBB\xBF"), '\n')) {
    ++number;
    const std::vector<std::string> words =
        absl::StrSplit(line, absl::ByAnyChar(" \t\r"), absl::SkipEmpty());
    if (words.empty() || words[0].starts_with('#')) continue;
    DSV_ASSIGN_OR_RETURN(Grant grant, ReadGrant(words, number));
    if (user_of_digest.try_emplace(grant.digest, grant.user.name).first->second !=
        grant.user.name) {
      return Invalid("the token on line ", number, " already belongs to another user");
    }
    tokens.grants_.push_back(std::move(grant));
  }
  if (!tokens.required()) return Invalid("there is no token in it");
  DSV_RETURN_IF_ERROR(SettleUsers(tokens.grants_));
  return tokens;
}

absl::StatusOr<Tokens> Tokens::Load(const std::string& path) {
  DSV_ASSIGN_OR_RETURN(const std::string text, ReadCredentialFile(path));
  absl::StatusOr<Tokens> tokens = Parse(text);
  if (!tokens.ok()) {
    return Invalid(path, ": ", tokens.status().message());
  }
  if (EveryoneCanRead(path)) {
    std::error_code error;
    std::filesystem::permissions(path, std::filesystem::perms::others_all,
                                 std::filesystem::perm_options::remove, error);
    LogWarning(error ? "every user of this machine can read the tokens file; run `chmod o-r` on it"
                     : "every user of this machine could read the tokens file; now they cannot",
               {{"path", path}});
  }
  return tokens;
}

absl::StatusOr<User> Tokens::Authorize(std::string_view header, Role needed) const {
  if (!required()) return User();
  const std::string digest = Sha256(TokenIn(std::string(header)));
  const Grant* best = nullptr;
  bool known = false;
  for (const Grant& grant : grants_) {
    if (grant.digest != digest) continue;
    known = true;
    const bool enough =
        grant.role == Role::kWorker ? needed == Role::kWorker : grant.role >= needed;
    if (enough && (best == nullptr || grant.role > best->role)) best = &grant;
  }
  if (best != nullptr) return best->user;
  if (known) {
    return absl::PermissionDeniedError(
        absl::StrCat("this needs ", needed == Role::kAdmin ? "an " : "a ",
                     kRoleNames.at(static_cast<size_t>(needed)), " token"));
  }
  return absl::UnauthenticatedError(header.empty() ? "this server needs a token"
                                                   : "this server does not know that token");
}

std::string Sha256(const std::string& bytes) {
  std::string digest(SHA256_DIGEST_LENGTH, '\0');
  SHA256(reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size(),
         reinterpret_cast<unsigned char*>(digest.data()));
  return digest;
}

bool IsWellFormedToken(std::string_view token) {
  return std::all_of(token.begin(), token.end(), absl::ascii_isgraph);
}

absl::StatusOr<std::string> ReadCredentialFile(const std::string& path) {
  if (path.empty()) return "";
  if (struct stat file{};
      stat(path.c_str(), &file) == 0 && S_ISREG(file.st_mode) && (file.st_mode & S_IWOTH) != 0) {
    return Invalid("every user of this machine may write ", path, "; run `chmod 600` on it");
  }
  absl::StatusOr<std::string> contents = ReadFile(path, kMaxCredentialBytes);
  if (!contents.ok()) return Invalid(contents.status().message());
  if (contents->empty()) return Invalid(path, " is empty");
  return contents;
}

}  // namespace dsv::rpc
