#pragma once

#include <memory>

#include "common/rpc/http_server.h"
#include "coordinator/cluster/leader.h"
#include "coordinator/scheduling/path_roots.h"

namespace grpc {
class Service;
}

// The two gRPC services and the dashboard's routes. They only translate requests. The arguments of
// these functions must outlive the services.
namespace dsv::coordinator {

// WatchJob and StreamLogs calls that may be open at once. Each holds a thread.
inline constexpr int kMaxWatchers = 256;

std::unique_ptr<grpc::Service> NewJobService(const Leadership& leadership,
                                             const rpc::Listener& listener, const PathRoots& roots);

std::unique_ptr<grpc::Service> NewWorkerService(const Leadership& leadership,
                                                const rpc::Listener& listener);

void MountDashboard(httplib::Server& server, const Leadership& leadership);

}  // namespace dsv::coordinator
