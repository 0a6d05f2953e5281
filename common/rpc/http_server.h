#pragma once

#include <functional>
#include <memory>
#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "common/rpc/listener.h"

namespace httplib {
class Server;
}

namespace dsv::rpc {

// A daemon's HTTP port. /healthz and /readyz are open to all; /metrics and every other route need
// the viewer role if the listener has tokens.
class HttpServer {
 public:
  // Called on the server's threads.
  struct Handlers {
    std::function<absl::Status()> ready;
    std::function<absl::StatusOr<std::string>()> metrics;
    std::function<void(httplib::Server&)> mount;  // Adds routes before serving starts. Optional.
  };

  // Serves until it is destroyed.
  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(const Listener& listener,
                                                           const Handlers& handlers);
  ~HttpServer();

  // The address, with the port that was actually bound.
  const Endpoint& endpoint() const { return endpoint_; }

 private:
  HttpServer(std::unique_ptr<httplib::Server> server, Endpoint endpoint);

  std::unique_ptr<httplib::Server> server_;
  Endpoint endpoint_;
  std::thread thread_;
};

}  // namespace dsv::rpc
