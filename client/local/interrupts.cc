#include "client/local/interrupts.h"

#include <atomic>
#include <csignal>
#include <ctime>

#include "common/system/status_macros.h"

namespace dsv::client {
namespace {

std::atomic<int> interrupt_count = 0;
std::atomic<int64_t> last_interrupt_ms = 0;

// Wrappers such as timeout(1) deliver one signal twice, directly and through the process group.
void CountInterrupt(int /*signal*/) {
  constexpr int64_t kEchoMs = 100;
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC, &now);
  const int64_t now_ms = now.tv_sec * 1000 + now.tv_nsec / 1'000'000;
  if (now_ms - last_interrupt_ms.exchange(now_ms) > kEchoMs) ++interrupt_count;
}

}  // namespace

void CatchInterrupts() {
  std::signal(SIGINT, CountInterrupt);
  std::signal(SIGTERM, CountInterrupt);
  // Under nohup, SIGHUP is already ignored and must stay so.
  if (std::signal(SIGHUP, CountInterrupt) == SIG_IGN) std::signal(SIGHUP, SIG_IGN);
  std::signal(SIGPIPE, SIG_IGN);
}

int InterruptCount() { return interrupt_count; }

absl::Status Interrupted() { return absl::CancelledError("Interrupted."); }

absl::Status RunHelper(const SpawnOptions& command) {
  CatchInterrupts();
  DSV_ASSIGN_OR_RETURN(const auto helper, Subprocess::Spawn(command));
  while (!helper->WaitFor(absl::Milliseconds(50))) {
    if (InterruptCount() == 0) continue;
    helper->Signal(SIGINT);
    helper->WaitFor(absl::Seconds(2));
    return Interrupted();
  }
  const ExitStatus exit = helper->Wait();
  if (exit.ok()) return absl::OkStatus();
  if (exit.code == 1) return absl::AbortedError("");
  if (exit.code == 2) return Invalid("");
  return absl::AbortedError(command.argv.front() + " " + exit.ToString());
}

}  // namespace dsv::client
