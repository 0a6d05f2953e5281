#include "common/rpc/interfaces.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <unistd.h>

#include <array>
#include <climits>
#include <memory>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/system/files.h"
#include "common/system/status_macros.h"

namespace dsv::rpc {
namespace {

using Addresses = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

absl::StatusOr<Addresses> Resolve(const std::string& host, int port) {
  const addrinfo hints{.ai_socktype = SOCK_DGRAM};
  addrinfo* found = nullptr;
  const int error = getaddrinfo(host.c_str(), absl::StrCat(port).c_str(), &hints, &found);
  if (error == 0) return Addresses(found, freeaddrinfo);
  return absl::UnavailableError(absl::StrCat("cannot resolve ", host, ": ", gai_strerror(error)));
}

// Returns the IP address as text, or "" for any other kind of address.
std::string Spell(const sockaddr* address) {
  std::array<char, NI_MAXHOST> text{};
  if (address == nullptr) return "";
  const socklen_t size = address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  getnameinfo(address, size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  return text.data();
}

struct Interface {
  std::string name;
  std::string address;
};

std::vector<Interface> RunningInterfaces() {
  std::vector<Interface> interfaces;
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return interfaces;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    std::string address = Spell(entry->ifa_addr);
    if (address.empty() || (entry->ifa_flags & IFF_RUNNING) == 0) continue;
    interfaces.push_back({entry->ifa_name, std::move(address)});
  }
  freeifaddrs(first);
  return interfaces;
}

// The text of a link-local IPv6 address ends in "%INTERFACE".
bool IsRoutable(const std::string& address) {
  return !IsLoopback(address) && address.find('%') == std::string::npos;
}

}  // namespace

absl::StatusOr<std::string> InterfaceOf(const std::string& address) {
  if (IsLoopback(address)) return "lo";
  DSV_ASSIGN_OR_RETURN(const Addresses resolved, Resolve(address, 0));
  for (const Interface& interface : RunningInterfaces()) {
    if (interface.address == Spell(resolved->ai_addr)) return interface.name;
  }
  return absl::NotFoundError("no interface has the address " + address);
}

absl::StatusOr<std::string> AddressTowards(const Endpoint& peer) {
  DSV_ASSIGN_OR_RETURN(const Addresses resolved, Resolve(peer.host, peer.port));
  const UniqueFd probe(socket(resolved->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  sockaddr_storage own{};
  socklen_t size = sizeof(own);
  if (connect(probe.get(), resolved->ai_addr, resolved->ai_addrlen) != 0 ||
      getsockname(probe.get(), reinterpret_cast<sockaddr*>(&own), &size) != 0) {
    return FileError("find a route to", peer.host);
  }
  return Spell(reinterpret_cast<sockaddr*>(&own));
}

std::string OwnAddress() {
  std::array<char, HOST_NAME_MAX + 1> host{};
  gethostname(host.data(), HOST_NAME_MAX);
  const absl::StatusOr<Addresses> named = Resolve(host.data(), 0);
  for (const addrinfo* entry = named.ok() ? named->get() : nullptr; entry != nullptr;
       entry = entry->ai_next) {
    std::string address = Spell(entry->ai_addr);
    if (IsRoutable(address) && InterfaceOf(address).ok()) return address;
  }
  for (const Interface& interface : RunningInterfaces()) {
    if (IsRoutable(interface.address)) return interface.address;
  }
  return "127.0.0.1";
}

}  // namespace dsv::rpc
