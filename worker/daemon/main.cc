// dsv-worker: offers a machine's GPUs or cores to a coordinator, and supervises the trainers there.

#include <CLI/CLI.hpp>
#include <iostream>
#include <nlohmann/json.hpp>

#include "common/rpc/server_process.h"
#include "common/system/log.h"
#include "common/system/version.h"
#include "worker/daemon/daemon.h"
#include "worker/daemon/ranks/program_guard.h"

namespace dsv::daemon {
namespace {

constexpr char kExamples[] = R"(Examples:
  dsv-worker                                   every GPU, for a coordinator on this machine
  dsv-worker --device cpu --cpu-slots 2
  dsv-worker --coordinator head:7470 --address 10.0.0.5 --tls-ca ca.pem --token-file token

SIGTERM has the ranks checkpoint before the worker exits. SIGINT, or a second signal, kills them.)";

void AddSeconds(CLI::App& app, const std::string& name, absl::Duration& duration, double least,
                const std::string& help) {
  app.add_option_function<double>(
         name, [&duration](double seconds) { duration = absl::Seconds(seconds); }, help)
      ->check(CLI::Range(least, 86400.0))
      ->default_str(absl::StrCat(absl::ToDoubleSeconds(duration)));
}

void AddSlotFlags(CLI::App& app, DaemonOptions& options) {
  app.option_defaults()->group("Slots");
  app.add_option("--device", options.device, "What to offer; auto takes GPUs if there are any")
      ->check(CLI::IsMember({"auto", "cpu", "gpu"}));
  app.add_option("--cpu-slots", options.slots.cpu_slots, "Ranks to run at once without GPUs")
      ->check(CLI::Range(1, 1024));
  app.add_option("--threads", options.slots.threads,
                 "CPU threads for each rank; 0 divides the cores among the slots")
      ->check(CLI::Range(0, 1024));
  app.add_option("--gpus", options.slots.gpus,
                 "The GPUs to use, as indices among the visible ones, as in 0,1")
      ->delimiter(',')
      ->default_str("all");
  app.add_option("--share-gpus", options.slots.share_gpus,
                 "For tests: slots on each GPU, with NCCL set up for ranks that share one")
      ->check(CLI::Range(0, 64));
  app.add_option("--trainer", options.ranks.launch.trainer,
                 "The program to run for each rank instead of dsv-trainer");
  AddSeconds(app, "--silence-seconds", options.ranks.silence, 0.1,
             "The minimum time without progress before a rank counts as hung");
  AddSeconds(app, "--grace-seconds", options.ranks.grace, 0,
             "How long ranks get to checkpoint after SIGTERM");
}

void AddProgramFlags(CLI::App& app, DaemonOptions& options) {
  app.option_defaults()->group("Users' programs");
  ProgramOptions& programs = options.ranks.launch.programs;
  CLI::Option* const allow = app.add_flag("--allow-programs", programs.allowed,
                                          "Let every submitter run any code on this machine");
  app.add_option("--program-user", options.program_user,
                 "The user that programs run as; default: `nobody` if the worker runs as root, or "
                 "else the worker's user")
      ->needs(allow);
  app.add_option("--program-env", programs.variables,
                 "Variables to pass on to every program, as in HF_TOKEN,WANDB_API_KEY")
      ->delimiter(',')
      ->envname("DSV_PROGRAM_ENV")
      ->default_str("");
}

void AddNetworkFlags(CLI::App& app, DaemonOptions& options) {
  app.option_defaults()->group("Coordinator");
  rpc::ChannelOptions& channel = options.coordinator;
  app.add_option("--coordinator", channel.address,
                 "The coordinator's HOST:PORT; with a standby, give both, as in A:7470,B:7470");
  app.add_option("--worker-id", options.worker_id,
                 "This worker's name, unique in the cluster; default: the host name");
  app.add_option("--address", options.ranks.launch.address,
                 "Where other workers' ranks reach this machine, or auto; default: 127.0.0.1");
  app.add_option("--token-file", channel.token_file,
                 "A file that holds a worker token; or set DSV_WORKER_TOKEN");
  app.add_option("--tls-ca", channel.tls_ca, "The CA certificates to trust; default: the system's");
  app.add_option("--tls-cert", channel.tls_cert, "A client certificate");
  app.add_option("--tls-key", channel.tls_key, "That certificate's private key");
  app.add_flag("--insecure", channel.insecure,
               "Obey another machine's or user's coordinator without TLS");
  app.add_flag("--private", options.http_security.owner_only,
               "Obey only this user's coordinator, and show metrics only to this user");
  app.add_flag("--supervised", options.supervised, "A second SIGTERM does not kill the ranks");

  app.option_defaults()->group("Metrics and probes");
  rpc::ListenerSecurity& http = options.http_security;
  app.add_option("--http-listen", options.http_address, "HOST:PORT; port 0 picks a free one");
  app.add_option("--http-tokens-file", http.tokens_file, "A file with lines of 'viewer TOKEN'");
  app.add_option("--http-tls-cert", http.tls_cert, "A server certificate");
  app.add_option("--http-tls-key", http.tls_key, "That certificate's private key");
  app.add_flag("--http-insecure", http.insecure, "Listen beyond loopback without TLS and tokens");
  app.add_option("--address-file", options.address_file,
                 "Write the HTTP address to this file, as JSON, once attached to the coordinator");
}

int Main(int argc, char** argv) {
  RunGuardIfAsked(argc, argv);
  DaemonOptions options{.trainer_has_cuda = DSV_TRAINER_HAS_CUDA != 0};
  std::string log_format = "text";
  bool list_gpus = false;
  CLI::App app("Offers this machine's GPUs or cores to a DSV coordinator.", "dsv-worker");
  app.footer(kExamples);
  app.set_version_flag("--version", "dsv-worker " + std::string(Version()));
  app.option_defaults()->always_capture_default();
  app.add_flag("--list-gpus", list_gpus, "Print the visible GPUs as JSON, and exit");
  app.add_option("--log-format", log_format)->check(CLI::IsMember({"text", "json"}));
  AddSlotFlags(app, options);
  AddProgramFlags(app, options);
  AddNetworkFlags(app, options);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  if (list_gpus) {
    nlohmann::json list = nlohmann::json::array();
    for (const Gpu& gpu : ListGpus().value_or(std::vector<Gpu>())) {
      list.push_back({{"uuid", gpu.uuid}, {"name", gpu.name}, {"memory_bytes", gpu.memory_bytes}});
    }
    std::cout << list << "\n";
    return 0;
  }
  rpc::PrepareServerProcess();
  InitLog({"dsv-worker", log_format == "json" ? LogFormat::kJson : LogFormat::kText});
  return rpc::ExitCodeFor(RunDaemon(options));
}

}  // namespace
}  // namespace dsv::daemon

int main(int argc, char** argv) { return dsv::daemon::Main(argc, argv); }
