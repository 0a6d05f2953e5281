#include "worker/daemon/ranks/trainer_launch.h"

#include <fcntl.h>
#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cstdlib>

#include "absl/strings/str_cat.h"
#include "common/job/program.h"
#include "common/job/recipe.h"
#include "common/rpc/interfaces.h"
#include "common/system/status_macros.h"

namespace dsv::daemon {
namespace {

constexpr int kChannelFd = 3;
constexpr int kStoreFd = 4;

// A variable that the user has set is left alone.
void SetNcclDefaults(const std::string& address, SpawnOptions& spawn) {
  const auto set = [&](const char* name, const std::string& value) {
    if (getenv(name) == nullptr) spawn.environment.try_emplace(name, value);
  };
  // NCCL would otherwise pick an interface of its own. The "=" asks for an exact match.
  if (const absl::StatusOr<std::string> interface = rpc::InterfaceOf(address); interface.ok()) {
    set("NCCL_SOCKET_IFNAME", "=" + *interface);
  }
  // Two communicators on one device deadlock unless every rank's kernels start in one order.
  set("NCCL_LAUNCH_ORDER_IMPLICIT", "1");
}

// Builds a program's or recipe's command from the trainer's descriptors and device variables.
absl::StatusOr<SpawnOptions> InPlaceOfTrainer(SpawnOptions trainer, const LaunchOptions& options,
                                              const LocalSlot& slot,
                                              const v1::RankAssignment& assignment) {
  auto& variables = trainer.environment;
  variables["DSV_CHANNEL_FD"] = absl::StrCat(kChannelFd);
  variables["OMP_NUM_THREADS"] = absl::StrCat(slot.threads);
  variables.try_emplace("CUDA_VISIBLE_DEVICES", "");
  // Gloo would otherwise advertise the host name's address, which is often a loopback one.
  if (const absl::StatusOr<std::string> interface = rpc::InterfaceOf(options.address);
      interface.ok() && getenv("GLOO_SOCKET_IFNAME") == nullptr) {
    variables["GLOO_SOCKET_IFNAME"] = *interface;
  }
  DSV_ASSIGN_OR_RETURN(SpawnOptions program,
                       IsRecipe(assignment.spec())
                           ? RecipeCommand(assignment, variables)
                           : ProgramCommand(options.programs, assignment, variables));
  program.descriptors = std::move(trainer.descriptors);
  return program;
}

}  // namespace

absl::StatusOr<UniqueFd> ListenOnFreePort(const std::string& address, int& port) {
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(address.c_str(), "0", &hints, &found); error != 0) {
    return absl::UnavailableError(
        absl::StrCat("cannot resolve ", address, ": ", gai_strerror(error)));
  }
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(found, freeaddrinfo);
  UniqueFd listener(socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  sockaddr_in6 bound{};  // This also fits an IPv4 address, whose port is at the same offset.
  socklen_t size = sizeof(bound);
  if (!listener.valid() || bind(listener.get(), found->ai_addr, found->ai_addrlen) != 0 ||
      listen(listener.get(), SOMAXCONN) != 0 ||
      getsockname(listener.get(), reinterpret_cast<sockaddr*>(&bound), &size) != 0) {
    return FileError("listen on", address);
  }
  port = ntohs(bound.sin6_port);
  return listener;
}

absl::StatusOr<LaunchedTrainer> LaunchTrainer(const LaunchOptions& options, const LocalSlot& slot,
                                              const v1::RankAssignment& assignment) {
  LaunchedTrainer launched;
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    return FileError("make a socket pair for", options.trainer);
  }
  launched.channel.Reset(ends[0]);
  const UniqueFd child_channel(ends[1]);
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return FileError("make a pipe for", options.trainer);
  launched.output.Reset(ends[0]);
  const UniqueFd child_output(ends[1]);
  fcntl(launched.output.get(), F_SETFL, O_NONBLOCK);

  SpawnOptions spawn{
      .argv = {options.trainer, "--channel-fd", absl::StrCat(kChannelFd), "--device", slot.device,
               "--threads", absl::StrCat(slot.threads), "--address", options.address},
      .environment = {slot.environment.begin(), slot.environment.end()},
      .descriptors = {{STDOUT_FILENO, child_output.get()},
                      {STDERR_FILENO, child_output.get()},
                      {kChannelFd, child_channel.get()}}};
  spawn.environment["DSV_TOKEN"] = std::nullopt;  // A trainer does not need the token.
  // OpenMP's idle threads would otherwise spin, which is very slow on shared cores.
  if (!slot.gpu && getenv("OMP_WAIT_POLICY") == nullptr) {
    spawn.environment["OMP_WAIT_POLICY"] = "passive";
  }
  if (slot.gpu) SetNcclDefaults(options.address, spawn);
  UniqueFd store;
  if (IsProgram(assignment.spec()) || IsRecipe(assignment.spec())) {
    v1::RankAssignment complete = assignment;
    if (assignment.rank() == 0) {
      DSV_RETURN_IF_ERROR(ListenOnFreePort(options.address, launched.store_port).status());
      complete.set_store_port(launched.store_port);
    }
    DSV_ASSIGN_OR_RETURN(spawn, InPlaceOfTrainer(spawn, options, slot, complete));
  } else if (assignment.rank() == 0) {
    DSV_ASSIGN_OR_RETURN(store, ListenOnFreePort(options.address, launched.store_port));
    spawn.argv.insert(spawn.argv.end(), {"--store-fd", absl::StrCat(kStoreFd)});
    spawn.descriptors[kStoreFd] = store.get();
  }
  DSV_ASSIGN_OR_RETURN(launched.process, Subprocess::Spawn(spawn));
  return launched;
}

}  // namespace dsv::daemon
