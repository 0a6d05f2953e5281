#include "tests/attention/ranks.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <arpa/inet.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <gtest/gtest.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <utility>
#include <vector>

namespace dsv::attention {
namespace {

constexpr int kNoGpu = 77;

// A forked child could not use a thread pool that its parent had started.
const bool kSingleThreaded = (at::set_num_threads(1), true);

int RunRank(trainer::RendezvousOptions rendezvous,
            const std::function<void(trainer::Rendezvous&)>& body) {
  if (rendezvous.device.is_cuda() && !at::hasCUDA()) return kNoGpu;
  if (rendezvous.device.is_cuda() && std::cmp_less_equal(rendezvous.ranks, at::getNumGPUs())) {
    rendezvous.device.set_index(static_cast<at::DeviceIndex>(rendezvous.rank));
  } else if (rendezvous.device.is_cuda()) {
    // NCCL refuses two ranks on one GPU unless it takes them for different hosts.
    setenv("NCCL_HOSTID", ("test-rank-" + std::to_string(rendezvous.rank)).c_str(), 1);
    setenv("NCCL_IB_DISABLE", "1", 1);
  }
  setenv("NCCL_SOCKET_IFNAME", "lo", 1);
  const c10::DeviceGuard guard(rendezvous.device);
  SCOPED_TRACE(testing::Message() << "rank " << rendezvous.rank << " of " << rendezvous.ranks);
  try {
    trainer::Rendezvous joined(rendezvous);
    body(joined);
  } catch (const std::exception& error) {
    ADD_FAILURE() << error.what();
  }
  return testing::Test::HasFailure() ? 1 : 0;
}

}  // namespace

void OnRanks(int ranks, at::Device device, const std::function<void(const ProcessGroup&)>& body) {
  OnRanks(ranks, device, [&](trainer::Rendezvous& rendezvous) { body(rendezvous.all()); });
}

void OnRanks(int ranks, at::Device device, const std::function<void(trainer::Rendezvous&)>& body) {
  const int listener = socket(AF_INET, SOCK_STREAM, 0);
  sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof(address);
  ASSERT_EQ(bind(listener, reinterpret_cast<sockaddr*>(&address), size), 0);
  ASSERT_EQ(listen(listener, SOMAXCONN), 0);
  ASSERT_EQ(getsockname(listener, reinterpret_cast<sockaddr*>(&address), &size), 0);

  std::vector<pid_t> children;
  std::fflush(nullptr);
  for (int rank = 0; rank < ranks; ++rank) {
    children.push_back(fork());
    ASSERT_GE(children.back(), 0);
    if (children.back() != 0) continue;
    trainer::RendezvousOptions rendezvous = {.rank = rank,
                                             .ranks = ranks,
                                             .store_port = ntohs(address.sin_port),
                                             .device = device,
                                             .timeout = std::chrono::minutes(3)};
    if (rank == 0) {
      rendezvous.store_fd = listener;
    } else {
      close(listener);
    }
    const int code = RunRank(rendezvous, body);
    std::fflush(nullptr);
    _exit(code);
  }
  close(listener);

  bool skipped = false;
  for (const pid_t child : children) {
    int status = 0;
    ASSERT_EQ(waitpid(child, &status, 0), child);
    if (WIFEXITED(status) && WEXITSTATUS(status) == kNoGpu) {
      skipped = true;
    } else {
      EXPECT_EQ(status, 0) << "a rank failed";
    }
  }
  if (skipped) GTEST_SKIP() << "there is no GPU";
}

at::Device OwnDevice(at::Device device) {
  return device.is_cpu() ? device : c10::impl::VirtualGuardImpl(device.type()).getDevice();
}

}  // namespace dsv::attention
