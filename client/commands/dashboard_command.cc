#include <absl/strings/str_cat.h>
#include <absl/time/clock.h>

#include <filesystem>

#include "client/commands/command.h"
#include "client/console.h"
#include "client/local/interrupts.h"
#include "common/rpc/http_server.h"
#include "common/run/run_layout.h"
#include "common/system/status_macros.h"
#include "coordinator/dashboard/dashboard.h"

namespace dsv::client {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxRuns = 32;

absl::StatusOr<std::vector<fs::path>> FindRuns(const std::vector<std::string>& folders) {
  if (folders.size() > kMaxRuns) {
    return Invalid(folders.size(), " runs are given; allowed: at most ", kMaxRuns);
  }
  std::vector<fs::path> runs;
  for (const std::string& folder : folders) {
    std::error_code error;
    const fs::path& run = runs.emplace_back(fs::canonical(folder, error));
    if (error || !fs::is_regular_file(run / kMetricsFileName, error)) {
      return absl::NotFoundError(
          absl::StrCat(folder, " is not the folder of a run: it holds no ", kMetricsFileName));
    }
  }
  return runs;
}

struct {
  std::vector<std::string> folders;
  int64_t port = 0;
} flags;

absl::Status Serve() {
  DSV_ASSIGN_OR_RETURN(const std::vector<fs::path> runs, FindRuns(flags.folders));
  if (flags.port < 0 || flags.port > 65535) {
    return Invalid("--port is ", flags.port, "; allowed: 0 to 65535");
  }
  DSV_ASSIGN_OR_RETURN(
      const rpc::Listener listener,
      rpc::CheckListener(absl::StrCat("127.0.0.1:", flags.port), {.owner_only = true}));
  const rpc::HttpServer::Handlers handlers{
      .ready = [] { return absl::OkStatus(); },
      .metrics = [] { return std::string(); },
      .mount = [&](httplib::Server& server) { dashboard::MountRuns(server, runs); }};
  CatchInterrupts();
  DSV_ASSIGN_OR_RETURN(const auto server, rpc::HttpServer::Start(listener, handlers));
  PrintLine("Open http://" + server->endpoint().ToString() + "/ in a browser. Ctrl-C stops.");
  while (InterruptCount() == 0) absl::SleepFor(absl::Milliseconds(100));
  return absl::OkStatus();
}

}  // namespace

Command DashboardCommand() {
  return {"dashboard",
          "Compare the curves and samples of runs in a browser",
          {{"RUN", &flags.folders, "", "The folders of one or more runs", true},
           {"--port", &flags.port, "N", "The port to serve on; 0 takes any that is free"}},
          {"dsv dashboard runs/rank-16 runs/rank-64", "dsv dashboard runs/* --port 8080"},
          Serve,
          "It needs no cluster and only reads. It answers only you, on this machine; from\n"
          "another one, forward the port with `ssh -L`."};
}

}  // namespace dsv::client
