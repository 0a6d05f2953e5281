#include "common/rpc/http_server.h"

#include <httplib.h>

#include "absl/strings/str_cat.h"
#include "common/rpc/socket_owner.h"
#include "common/rpc/task_queue.h"
#include "common/system/files.h"
#include "common/system/status_macros.h"

namespace dsv::rpc {
namespace {

constexpr size_t kMaxRequestBodyBytes = 4096;
constexpr int kMaxThreads = 1024;

// Gives each connection its own thread, up to a limit. With the library's fixed pool, a few slow
// clients or slow reads from storage would block health checks.
class GrowingPool final : public httplib::TaskQueue {
 public:
  void enqueue(std::function<void()> task) override { tasks_.Add(std::move(task)); }
  void shutdown() override { tasks_.Finish(); }

 private:
  rpc::TaskQueue tasks_{kMaxThreads};
};

void Answer(httplib::Response& response, int code, const absl::Status& status) {
  response.status = code;
  response.set_content(absl::StrCat(status.ok() ? "ok" : status.message(), "\n"), "text/plain");
}

bool NamesLoopback(const std::string& host_header) {
  absl::StatusOr<Endpoint> named = ParseEndpoint(host_header);
  if (!named.ok()) named = ParseEndpoint(host_header + ":80");
  return host_header.empty() || (named.ok() && IsLoopback(named->host));
}

absl::Status Admit(const Listener& listener, const httplib::Request& request) {
  if (request.path == "/healthz" || request.path == "/readyz") return absl::OkStatus();
  if (listener.security.owner_only) {
    DSV_RETURN_IF_ERROR(
        CheckClientIsOurs({request.remote_addr, request.remote_port}, listener.endpoint.port));
  }
  // This prevents DNS rebinding, in which a web page points its own host name at 127.0.0.1.
  if (!listener.tokens.required() && !listener.security.insecure &&
      !NamesLoopback(request.get_header_value("Host"))) {
    return absl::PermissionDeniedError("without tokens, this server answers only as localhost");
  }
  return listener.tokens.Authorize(request.get_header_value("Authorization"), Role::kViewer)
      .status();
}

void Guard(httplib::Server& server, const Listener& listener) {
  server.set_pre_routing_handler(
      [listener](const httplib::Request& request, httplib::Response& response) {
        if (request.method != "GET" && request.method != "HEAD") {
          response.set_header("Allow", "GET, HEAD");
          Answer(response, 405, Invalid("this port is read-only"));
          return httplib::Server::HandlerResponse::Handled;
        }
        const absl::Status admitted = Admit(listener, request);
        if (admitted.ok()) return httplib::Server::HandlerResponse::Unhandled;
        const bool unknown = absl::IsUnauthenticated(admitted);
        if (unknown)
          response.set_header("WWW-Authenticate", "Basic realm=\"DSV: password is a token\"");
        Answer(response, unknown ? 401 : 403, admitted);
        return httplib::Server::HandlerResponse::Handled;
      });
}

void Route(httplib::Server& server, const HttpServer::Handlers& handlers) {
  server.Get("/healthz", [](const httplib::Request&, httplib::Response& response) {
    Answer(response, 200, absl::OkStatus());
  });
  server.Get("/readyz",
             [ready = handlers.ready](const httplib::Request&, httplib::Response& response) {
               const absl::Status status = ready();
               Answer(response, status.ok() ? 200 : 503, status);
             });
  server.Get("/metrics",
             [metrics = handlers.metrics](const httplib::Request&, httplib::Response& response) {
               const absl::StatusOr<std::string> page = metrics();
               if (!page.ok()) return Answer(response, 503, page.status());
               response.set_content(*page, "text/plain; version=0.0.4; charset=utf-8");
             });
  if (handlers.mount) handlers.mount(server);
}

std::unique_ptr<httplib::Server> NewServer(const Listener& listener) {
  if (!listener.tls()) return std::make_unique<httplib::Server>();
  const ListenerSecurity& files = listener.security;
  return std::make_unique<httplib::SSLServer>(
      files.tls_cert.c_str(), files.tls_key.c_str(),
      files.tls_client_ca.empty() ? nullptr : files.tls_client_ca.c_str());
}

}  // namespace

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(const Listener& listener,
                                                              const Handlers& handlers) {
  std::unique_ptr<httplib::Server> server = NewServer(listener);
  if (!server->is_valid()) {
    return Invalid(listener.security.tls_cert, " and ", listener.security.tls_key,
                   " are not a PEM certificate and its key");
  }
  // The library's default, SO_REUSEPORT, would silently let two daemons share a port.
  const auto listening = std::make_shared<int>(-1);
  server->set_socket_options([listening](int socket) {
    *listening = socket;
    const int on = 1;
    setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
    const int off = 0;  // This lets [::] serve IPv4 too.
    setsockopt(socket, IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof(off));
  });
  server->new_task_queue = [] { return new GrowingPool; };
  server->set_payload_max_length(kMaxRequestBodyBytes);
  server->set_keep_alive_timeout(1);  // An idle connection holds a thread, and delays shutdown.
  Route(*server, handlers);

  Endpoint bound = listener.endpoint;
  const auto bind = [&](const std::string& host) {
    const int port = listener.endpoint.port;
    if (port == 0) return server->bind_to_any_port(host);
    return server->bind_to_port(host, port) ? port : -1;
  };
  // As for gRPC, [::] means every address, also on a machine without IPv6.
  const bool has_ipv6 = UniqueFd(socket(AF_INET6, SOCK_STREAM, 0)).valid();
  bound.port = bind(bound.host == "::" && !has_ipv6 ? "0.0.0.0" : bound.host);
  if (bound.port < 0) {
    return absl::UnavailableError(absl::StrCat("cannot serve HTTP on ",
                                               listener.endpoint.ToString(),
                                               ": it is in use, or is not this machine's"));
  }
  // The library's backlog is 5, so a burst of connections would delay a health check for seconds.
  listen(*listening, SOMAXCONN);
  Guard(*server, {bound, listener.security, listener.tokens});
  return std::unique_ptr<HttpServer>(new HttpServer(std::move(server), bound));
}

HttpServer::HttpServer(std::unique_ptr<httplib::Server> server, Endpoint endpoint)
    : server_(std::move(server)), endpoint_(std::move(endpoint)) {
  thread_ = std::thread([this] { server_->listen_after_bind(); });
  // Wait until the server runs, because it ignores an earlier request to stop.
  while (!server_->is_running()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

HttpServer::~HttpServer() {
  server_->stop();
  thread_.join();
}

}  // namespace dsv::rpc
