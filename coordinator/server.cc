#include "coordinator/server.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/impl/service_type.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "common/files.h"
#include "common/log.h"
#include "common/rpc/channel.h"
#include "common/rpc/http_server.h"
#include "common/rpc/server_process.h"
#include "common/status_macros.h"
#include "coordinator/api/dashboard_source.h"
#include "coordinator/api/health.pb.h"
#include "coordinator/api/metrics.h"
#include "coordinator/api/services.h"
#include "coordinator/dashboard/dashboard.h"

namespace dsv::coordinator {
namespace {

namespace fs = std::filesystem;

constexpr auto kShutdownTime = std::chrono::milliseconds(200);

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
                             rpc::kKeepaliveMilliseconds / 2);
  std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
  if (server == nullptr || listener.endpoint.port == 0) {
    return absl::UnavailableError(
        absl::StrCat("cannot serve gRPC on ", address, ": it is in use, or is not this machine's"));
  }
  server->GetHealthCheckService()->SetServingStatus("dsv.v1.JobService", true);
  return server;
}

absl::StatusOr<UniqueFd> ClaimStateFolder(const fs::path& folder) {
  DSV_RETURN_IF_ERROR(CreateFolders(folder));
  absl::StatusOr<UniqueFd> lock = LockFile(folder / "lock");
  if (!absl::IsFailedPrecondition(lock.status())) return lock;
  return absl::FailedPreconditionError("another coordinator is using " + folder.string());
}

absl::StatusOr<ClusterOptions> MakeClusterOptions(const ServerOptions& options) {
  ClusterOptions cluster{.lease = absl::Seconds(options.lease_seconds),
                         .max_open_jobs = options.max_open_jobs,
                         .links = {options.intra_node_gbps, options.inter_node_gbps}};
  DSV_ASSIGN_OR_RETURN(cluster.runs_folder,
                       FollowLinks(options.runs_folder.empty() ? options.state_folder + "/runs"
                                                               : options.runs_folder));
  return cluster;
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
  DSV_ASSIGN_OR_RETURN(const ClusterOptions cluster, MakeClusterOptions(options));
  DSV_ASSIGN_OR_RETURN(const UniqueFd lock, ClaimStateFolder(options.state_folder));
  const fs::path database = fs::path(options.state_folder) / "coordinator.db";
  DSV_ASSIGN_OR_RETURN(const std::unique_ptr<Store> store, Store::Open(database));
  DSV_ASSIGN_OR_RETURN(const std::unique_ptr<StoreReader> reader, StoreReader::Open(database));

  ControlLoop loop(cluster, *store);
  const auto shown = NewDashboardSource(loop, *reader);
  const rpc::HttpServer::Handlers handlers{
      .ready = [&] { return loop.status(); },
      .metrics = [&] { return CollectMetrics(loop, *reader); },
      .mount = [&](httplib::Server& server) { dashboard::Mount(server, *shown); }};
  DSV_ASSIGN_OR_RETURN(const auto http, rpc::HttpServer::Start(http_listener, handlers));
  const auto jobs = NewJobService(loop, *reader, listener.tokens, roots);
  const auto workers = NewWorkerService(loop, listener.tokens);
  DSV_ASSIGN_OR_RETURN(const auto server, StartGrpc(listener, *jobs, *workers));
  const absl::Cleanup shut_down = [&] {
    loop.Stop();  // First, or it would take the closing streams for lost workers.
    server->Shutdown(std::chrono::system_clock::now() + kShutdownTime);
  };
  DSV_RETURN_IF_ERROR(Announce(options, listener, http->endpoint()));

  while (rpc::WaitForStopSignal(absl::Milliseconds(200)) == 0) DSV_RETURN_IF_ERROR(loop.status());
  return absl::OkStatus();
}

}  // namespace dsv::coordinator
