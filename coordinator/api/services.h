#pragma once

#include <memory>

#include "common/rpc/tokens.h"
#include "coordinator/jobs/control_loop.h"
#include "coordinator/scheduling/path_roots.h"
#include "coordinator/store/store_reader.h"

namespace grpc {
class Service;
}

// The two gRPC services. They only translate; all that they are given must outlive them.
namespace dsv::coordinator {

// WatchJob and StreamLogs calls that may be open at once. Each holds a thread.
inline constexpr int kMaxWatchers = 256;

std::unique_ptr<grpc::Service> NewJobService(ControlLoop& loop, StoreReader& reader,
                                             const rpc::Tokens& tokens, const PathRoots& roots);

std::unique_ptr<grpc::Service> NewWorkerService(ControlLoop& loop, const rpc::Tokens& tokens);

}  // namespace dsv::coordinator
