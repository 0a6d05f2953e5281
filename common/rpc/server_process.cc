#include "common/rpc/server_process.h"

#include <sys/resource.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "common/system/files.h"
#include "common/system/log.h"

namespace dsv::rpc {
namespace {

sigset_t StopSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  sigaddset(&signals, SIGINT);
  return signals;
}

}  // namespace

void PrepareServerProcess() {
  const sigset_t signals = StopSignals();
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  // With these signals ignored, a failed write returns an error instead of killing the process.
  for (const int signal : {SIGPIPE, SIGXFSZ}) std::signal(signal, SIG_IGN);
  if (rlimit files; getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
  }
  // Debian's Abseil enables deadlock detection, which makes all of gRPC's locks share a global
  // lock.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
}

int WaitForStopSignal(absl::Duration timeout) {
  const sigset_t signals = StopSignals();
  const timespec wait = absl::ToTimespec(timeout);
  return std::max(sigtimedwait(&signals, nullptr, &wait), 0);
}

void ExitAtTheLatest(absl::Duration patience, int code) {
  std::thread([patience, code] {
    std::this_thread::sleep_for(absl::ToChronoMilliseconds(patience));
    std::_Exit(code);
  }).detach();
}

absl::Status WriteAddressFile(const std::string& path,
                              const std::map<std::string, std::string>& addresses) {
  if (path.empty()) return absl::OkStatus();
  return WriteFileAtomically(path, nlohmann::json(addresses).dump() + "\n");
}

int ExitCodeFor(const absl::Status& status) {
  if (status.ok()) return 0;
  LogError(std::string(status.message()));
  return absl::IsInvalidArgument(status) ? 2 : 1;
}

}  // namespace dsv::rpc
