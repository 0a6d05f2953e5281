#include "coordinator/server.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/impl/service_type.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <csignal>

#include "absl/strings/str_cat.h"
#include "common/rpc/channel.h"
#include "common/rpc/http_server.h"
#include "common/rpc/server_process.h"
#include "common/system/files.h"
#include "common/system/log.h"
#include "common/system/status_macros.h"
#include "coordinator/api/health.pb.h"
#include "coordinator/api/metrics.h"
#include "coordinator/api/services.h"
#include "coordinator/campaign.h"
#include "coordinator/store/move_state.h"

namespace dsv::coordinator {
namespace {

namespace fs = std::filesystem;

constexpr auto kShutdownTime = std::chrono::milliseconds(200);
constexpr absl::Duration kLongestShutdown = absl::Seconds(8);
constexpr absl::Duration kPollInterval = absl::Milliseconds(200);

absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> Credentials(
    const rpc::Listener& listener) {
  if (!listener.tls()) return grpc::InsecureServerCredentials();
  const rpc::ListenerSecurity& files = listener.security;
  grpc::SslServerCredentialsOptions tls(
      files.tls_client_ca.empty() ? GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE
                                  : GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  auto& identity = tls.pem_key_cert_pairs.emplace_back();
  DSV_ASSIGN_OR_RETURN(identity.cert_chain, rpc::ReadCredentialFile(files.tls_cert));
  DSV_ASSIGN_OR_RETURN(identity.private_key, rpc::ReadCredentialFile(files.tls_key));
  DSV_ASSIGN_OR_RETURN(tls.pem_root_certs, rpc::ReadCredentialFile(files.tls_client_ca));
  return grpc::SslServerCredentials(tls);
}

// Sets the listener's port to the one that was bound.
absl::StatusOr<std::unique_ptr<grpc::Server>> StartGrpc(rpc::Listener& listener,
                                                        grpc::Service& jobs,
                                                        grpc::Service& workers) {
  grpc::EnableDefaultHealthCheckService(true);
  google::protobuf::LinkMessageReflection<grpc::health::v1::HealthCheckRequest>();
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  DSV_ASSIGN_OR_RETURN(const auto credentials, Credentials(listener));
  const std::string address = listener.endpoint.ToString();
  grpc::ServerBuilder builder;
  builder.AddListeningPort(address, credentials, &listener.endpoint.port);
  builder.RegisterService(&jobs).RegisterService(&workers);
  builder.SetMaxReceiveMessageSize(rpc::kMaxMessageBytes);
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, rpc::kKeepaliveMilliseconds);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS,
                             rpc::kImpatientMilliseconds / 2);
  std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
  if (server == nullptr || listener.endpoint.port == 0) {
    return absl::UnavailableError(
        absl::StrCat("cannot serve gRPC on ", address, ": it is in use, or is not this machine's"));
  }
  return server;
}

absl::StatusOr<fs::path> ChooseRunsFolder(const ServerOptions& options, const PathRoots& roots) {
  if (!options.runs_folder.empty()) return FollowLinks(options.runs_folder);
  if (!options.state_folder.empty()) {
    DSV_ASSIGN_OR_RETURN(fs::path folder, FollowLinks(options.state_folder + "/runs"));
    if (roots.empty() || roots.Allows(folder)) return folder;
  }
  if (roots.empty()) return Invalid("--database needs --runs-dir or --root");
  return FollowLinks(options.roots.front() + "/runs");
}

absl::StatusOr<std::unique_ptr<rpc::HttpServer>> StartHttp(const rpc::Listener& listener,
                                                           const Leadership& leadership) {
  return rpc::HttpServer::Start(
      listener,
      {.ready =
           [&] {
             const auto leader = leadership.Get();
             return leader.ok() ? (*leader)->loop.readiness() : leader.status();
           },
       .metrics = [&] { return CollectMetrics(leadership.Get().value_or(nullptr).get()); },
       .mount = [&](httplib::Server& server) { MountDashboard(server, leadership); }});
}

bool StopIsAsked(const ServerOptions& options) {
  const int signal = rpc::WaitForStopSignal(kPollInterval);
  return signal == SIGINT || (signal == SIGTERM && !options.supervised);
}

// Serves as the leader whenever it can, and as a standby otherwise. `campaign` is null with SQLite.
absl::Status Serve(const ServerOptions& options, Campaign* campaign, Leadership& leadership,
                   grpc::HealthCheckServiceInterface& health) {
  do {
    std::shared_ptr<Leader> leader = leadership.Get().value_or(nullptr);
    if (leader == nullptr) {
      DSV_ASSIGN_OR_RETURN(leader, campaign->Poll());
    } else if (const absl::Status status = leader->loop.status(); !status.ok()) {
      if (campaign == nullptr) return status;
      LogWarning("no longer leading", {{"reason", status.message()}});
      leader.reset();
    }
    health.SetServingStatus("dsv.v1.JobService", leader != nullptr);
    leadership.Set(std::move(leader));
  } while (!StopIsAsked(options));
  return absl::OkStatus();
}

absl::Status Announce(const ServerOptions& options, const rpc::Listener& grpc,
                      const rpc::Endpoint& http) {
  const std::string dashboard =
      absl::StrCat(grpc.tls() ? "https" : "http", "://", http.ToString(), "/");
  LogInfo("listening", {{"grpc", grpc.endpoint.ToString()}, {"dashboard", dashboard}});
  if (options.roots.empty() && !rpc::IsLoopback(grpc.endpoint.host)) {
    LogWarning("no --root is given, so a job may name any path that its workers can reach");
  }
  return rpc::WriteAddressFile(
      options.address_file,
      {{"grpc", grpc.endpoint.ToString()}, {"http", http.ToString()}, {"dashboard", dashboard}});
}

}  // namespace

absl::Status RunServer(const ServerOptions& options) {
  DSV_ASSIGN_OR_RETURN(rpc::Listener listener,
                       rpc::CheckListener(options.address, options.security));
  DSV_ASSIGN_OR_RETURN(const rpc::Listener http_listener,
                       rpc::CheckListener(options.http_address, options.security));
  DSV_ASSIGN_OR_RETURN(const PathRoots roots, PathRoots::Create(options.roots));
  ClusterOptions cluster = options.cluster;
  DSV_ASSIGN_OR_RETURN(cluster.runs_folder, ChooseRunsFolder(options, roots));
  for (const rpc::Tokens::Grant& grant : listener.tokens.grants()) {
    if (grant.user.max_gpus) cluster.max_gpus[grant.user.name] = *grant.user.max_gpus;
  }

  UniqueFd lock;
  Leadership leadership;
  std::unique_ptr<Campaign> campaign;
  std::shared_ptr<Leader> first;
  if (options.database_url.empty()) {
    DSV_ASSIGN_OR_RETURN(lock, ClaimStateFolder(options.state_folder));
    DSV_ASSIGN_OR_RETURN(first, LeadWithSqlite(options.state_folder, cluster));
  } else {
    campaign = std::make_unique<Campaign>(options.database_url, cluster);
    DSV_ASSIGN_OR_RETURN(first, campaign->Poll());
    if (first == nullptr) LogInfo("standing by");
  }
  leadership.Set(std::move(first));

  DSV_ASSIGN_OR_RETURN(const auto http, StartHttp(http_listener, leadership));
  const auto jobs = NewJobService(leadership, listener, roots);
  const auto workers = NewWorkerService(leadership, listener);
  DSV_ASSIGN_OR_RETURN(const auto server, StartGrpc(listener, *jobs, *workers));
  server->GetHealthCheckService()->SetServingStatus("dsv.v1.JobService", leadership.Get().ok());
  absl::Status status = Announce(options, listener, http->endpoint());
  if (status.ok()) {
    status = Serve(options, campaign.get(), leadership, *server->GetHealthCheckService());
  }

  rpc::ExitAtTheLatest(kLongestShutdown, status.ok() ? 0 : 1);
  // Stop the loop first, or it would treat the closing streams as lost workers.
  if (const auto leader = leadership.Get(); leader.ok()) (*leader)->loop.Stop();
  server->Shutdown(std::chrono::system_clock::now() + kShutdownTime);
  return status;
}

absl::Status RunMove(const ServerOptions& options) {
  DSV_ASSIGN_OR_RETURN(const UniqueFd lock, ClaimStateFolder(options.state_folder));
  DSV_ASSIGN_OR_RETURN(
      const int64_t jobs,
      MoveState(fs::path(options.state_folder) / kDatabaseFileName, options.database_url));
  LogInfo("the state is now in PostgreSQL", {{"jobs", jobs}});
  return absl::OkStatus();
}

}  // namespace dsv::coordinator
