#include "common/rpc/socket_owner.h"

#include <arpa/inet.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <optional>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "common/system/files.h"

namespace dsv::rpc {
namespace {

// The number of tries at reading /proc/net/tcp, which may skip a socket while others open or close.
constexpr int kReadings = 5;

// Returns the endpoint in the format of proc_net_tcp(5). An IPv4 address has an IPv6 form too.
std::vector<std::string> Spellings(const std::string& host, int port) {
  std::array<uint32_t, 4> words{};
  std::vector<std::string> spellings;
  if (inet_pton(AF_INET, host.c_str(), &words[3]) == 1) {
    spellings.push_back(absl::StrFormat("%08X:%04X", words[3], port));
    words[2] = htonl(0xffff);
  } else if (inet_pton(AF_INET6, host.c_str(), words.data()) != 1) {
    return {};
  }
  spellings.push_back(
      absl::StrFormat("%08X%08X%08X%08X:%04X", words[0], words[1], words[2], words[3], port));
  return spellings;
}

// Returns whether our Unix user owns all open sockets at `local`, or nullopt if there are none.
// Closed sockets are ignored, since the kernel lists them as root's.
std::optional<bool> AreOurs(const std::vector<std::string>& local, const std::string& remote_end) {
  constexpr size_t kLocal = 1, kRemote = 2, kState = 3, kUser = 7, kInode = 9;
  std::optional<bool> ours;
  for (const char* table : {"/proc/net/tcp", "/proc/net/tcp6"}) {
    const std::string text = ReadFile(table).value_or("");
    for (const absl::string_view line : absl::StrSplit(text, '\n')) {
      const std::vector<std::string> fields = absl::StrSplit(line, ' ', absl::SkipEmpty());
      if (fields.size() <= kInode || std::ranges::count(local, fields[kLocal]) == 0 ||
          !fields[kRemote].ends_with(remote_end) || fields[kState] != "01" ||
          fields[kInode] == "0") {
        continue;
      }
      uid_t user = 0;
      ours = ours.value_or(true) && absl::SimpleAtoi(fields[kUser], &user) &&
             (user == geteuid() || user == 0);
    }
  }
  return ours;
}

bool Confirm(const std::vector<std::string>& local, const std::string& remote_end) {
  for (int reading = 0; reading < kReadings; ++reading) {
    if (const std::optional<bool> ours = AreOurs(local, remote_end)) return *ours;
  }
  return false;
}

}  // namespace

absl::Status CheckClientIsOurs(const Endpoint& client, int server_port) {
  if (Confirm(Spellings(client.host, client.port), absl::StrFormat(":%04X", server_port))) {
    return absl::OkStatus();
  }
  return absl::PermissionDeniedError(
      "this cluster is private to the user who started it; --tokens-file would admit others");
}

absl::Status CheckServerIsOurs(const Endpoint& server) {
  std::vector<std::string> local = Spellings(server.host, server.port);
  if (local.empty()) {  // The host is "localhost".
    local = Spellings("127.0.0.1", server.port);
    local.push_back(Spellings("::1", server.port).front());
  }
  if (Confirm(local, "")) return absl::OkStatus();
  return absl::PermissionDeniedError("another user's program listens on " + server.ToString());
}

}  // namespace dsv::rpc
