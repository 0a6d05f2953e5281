// dsv-coordinator: queues jobs, places them on workers, and keeps them going.

#include <CLI/CLI.hpp>
#include <cstdlib>

#include "common/rpc/server_process.h"
#include "common/system/log.h"
#include "common/system/version.h"
#include "coordinator/server.h"
#include "coordinator/store/database.h"

namespace dsv::coordinator {
namespace {

constexpr char kExamples[] = R"(Examples:
  dsv-coordinator --state-dir state            for workers and users on this machine
  dsv-coordinator --state-dir /var/lib/dsv --root /shared --runs-dir /shared/runs \
      --listen 0.0.0.0:7470 --tls-cert cert.pem --tls-key key.pem --tokens-file tokens

Jobs go on training while the coordinator is down, and it takes them up again when it starts.)";

// Adds a flag that gives a duration or a speed as a number of `unit`s.
template <typename Quantity>
CLI::Option* AddInUnits(CLI::App& app, const std::string& name, Quantity& value, Quantity unit,
                        const std::string& help) {
  const auto set = [&value, unit](double number) { value = number * unit; };
  return app.add_option_function<double>(name, set, help)
      ->default_str(value == Quantity() ? "" : absl::StrCat(value / unit));
}

void AddFlags(CLI::App& app, ServerOptions& options) {
  constexpr double kBytesPerGigabit = 1e9 / 8;
  ClusterOptions& cluster = options.cluster;
  app.add_option("--state-dir", options.state_folder,
                 "The folder for the SQLite database; best on a local disk");
  app.add_option(
         "--database", options.database_url,
         "A PostgreSQL URL, without its password, to use instead of SQLite; or set DSV_DATABASE")
      ->check([](const std::string& url) {
        return HoldsPassword(url) ? "every user can read a command line, so it must not hold a "
                                    "password; put the URL in DSV_DATABASE, or the password in "
                                    "PGPASSWORD or ~/.pgpass"
                                  : "";
      });
  app.add_option("--runs-dir", options.runs_folder,
                 "The folder for jobs that set no `output`; default: runs/ in --state-dir, or in "
                 "the first --root");
  app.add_option("--listen", options.address, "HOST:PORT for gRPC; port 0 picks a free one");
  app.add_option("--http-listen", options.http_address, "HOST:PORT for the dashboard and metrics");
  app.add_option("--address-file", options.address_file,
                 "Write the listening addresses to this file, as JSON");
  AddInUnits(app, "--lease-seconds", cluster.lease, absl::Seconds(1),
             "Treat a worker as lost after this long without a message")
      ->check(CLI::Range(1.0, 3600.0));
  app.add_option("--max-open-jobs", cluster.max_open_jobs,
                 "The most jobs that may be queued, running or paused at once")
      ->check(CLI::Range(1, 1'000'000));
  AddInUnits(app, "--keep-ended-days", cluster.keep_ended, absl::Hours(24),
             "Days to keep an ended job in the database, or 0 for ever; its files always stay")
      ->check(CLI::Range(0.0, 36500.0));
  AddInUnits(app, "--set-aside-seconds", cluster.set_aside, absl::Seconds(1),
             "How long a faulty worker gets no ranks; it doubles each time")
      ->check(CLI::Range(0.0, 1e9));
  app.add_flag("--adopt-workers", cluster.adopt_workers,
               "Take workers that belong to another database, and stop their ranks");
  app.add_flag("--supervised", options.supervised,
               "Ignore SIGTERM, for a parent that stops the workers first and then sends SIGINT");

  app.option_defaults()->group("Links, in gigabits a second for each rank");
  AddInUnits(app, "--intra-node-gbps", cluster.links.intra_node_bytes_per_second, kBytesPerGigabit,
             "Bandwidth within a node; by default each job measures it")
      ->check(CLI::Range(0.001, 1e6));
  AddInUnits(app, "--inter-node-gbps", cluster.links.inter_node_bytes_per_second, kBytesPerGigabit,
             "Bandwidth between nodes; by default each job measures it")
      ->check(CLI::Range(0.001, 1e6));

  app.option_defaults()->group("Access");
  rpc::ListenerSecurity& security = options.security;
  app.add_option("--root", options.roots, "A folder that jobs' paths must stay in; repeatable")
      ->default_str("");
  app.add_option(
      "--tokens-file", security.tokens_file,
      "Lines of 'viewer|submitter|admin|worker TOKEN [user=NAME] [max_gpus=N] [max_priority=N]'");
  app.add_option("--tls-cert", security.tls_cert, "The server's certificate, in PEM");
  app.add_option("--tls-key", security.tls_key, "That certificate's private key");
  app.add_option("--tls-client-ca", security.tls_client_ca,
                 "Also require client certificates signed by this authority");
  app.add_flag("--private", security.owner_only,
               "Admit only the user who runs the coordinator, even if others have tokens");
  app.add_flag("--insecure", security.insecure, "Admit anyone without TLS and tokens");
}

int Main(int argc, char** argv) {
  ServerOptions options;
  std::string log_format = "text";
  CLI::App app("Queues DSV jobs, places them on workers and keeps them going.", "dsv-coordinator");
  app.footer(kExamples);
  app.set_version_flag("--version", "dsv-coordinator " + std::string(Version()));
  app.option_defaults()->always_capture_default();
  app.add_option("--log-format", log_format)->check(CLI::IsMember({"text", "json"}));
  AddFlags(app, options);
  bool move_state = false;
  app.add_flag("--move-state", move_state, "Move --state-dir's jobs to --database, and exit")
      ->group("Options")
      ->needs("--state-dir");
  try {
    app.parse(argc, argv);
    if (const char* url = std::getenv("DSV_DATABASE"); url && options.database_url.empty()) {
      options.database_url = url;
    }
    if (move_state && options.database_url.empty()) throw CLI::RequiredError("--database");
    if (options.state_folder.empty() && options.database_url.empty()) {
      throw CLI::RequiredError("--state-dir or --database");
    }
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  rpc::PrepareServerProcess();
  InitLog({"dsv-coordinator", log_format == "json" ? LogFormat::kJson : LogFormat::kText});
  return rpc::ExitCodeFor(move_state ? RunMove(options) : RunServer(options));
}

}  // namespace
}  // namespace dsv::coordinator

int main(int argc, char** argv) { return dsv::coordinator::Main(argc, argv); }
