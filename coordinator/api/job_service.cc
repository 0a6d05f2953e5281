#include <algorithm>
#include <atomic>

#include "absl/cleanup/cleanup.h"
#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "common/rpc/status.h"
#include "common/status_macros.h"
#include "coordinator/api/authorize.h"
#include "coordinator/api/services.h"
#include "coordinator/store/job_record.h"
#include "dsv/v1/job_service.grpc.pb.h"

namespace dsv::coordinator {
namespace {

using grpc::ServerContext;
using rpc::Role;

constexpr int kDefaultPageSize = 100;
constexpr int kMaxPageSize = 1000;
constexpr size_t kMaxRequestIdBytes = 128;
constexpr int64_t kStreamBatch = 256;

absl::Status CheckNotNegative(const char* field, int64_t value) {
  if (value >= 0) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(field, " is ", value, "; allowed: 0 or more"));
}

absl::StatusOr<int> PageSize(int asked) {
  DSV_RETURN_IF_ERROR(CheckNotNegative("page_size", asked));
  return asked == 0 ? kDefaultPageSize : std::min(asked, kMaxPageSize);
}

template <typename Message>
absl::Status Assign(absl::StatusOr<Message> result, Message* response) {
  DSV_ASSIGN_OR_RETURN(*response, std::move(result));
  return absl::OkStatus();
}

class JobService final : public v1::JobService::Service {
 public:
  JobService(ControlLoop& loop, StoreReader& reader, const rpc::Tokens& tokens,
             const PathRoots& roots)
      : loop_(loop), reader_(reader), tokens_(tokens), roots_(roots) {}

  grpc::Status CreateJob(ServerContext* call, const v1::CreateJobRequest* request,
                         v1::Job* job) override {
    return Serve(call, Role::kSubmitter, [&] { return Assign(Create(*request), job); });
  }

  grpc::Status GetJob(ServerContext* call, const v1::GetJobRequest* request,
                      v1::Job* job) override {
    return Serve(call, Role::kViewer,
                 [&] { return Assign(reader_.GetJob(request->job_id()), job); });
  }

  grpc::Status ListJobs(ServerContext* call, const v1::ListJobsRequest* request,
                        v1::ListJobsResponse* page) override {
    return Serve(call, Role::kViewer, [&]() -> absl::Status {
      DSV_ASSIGN_OR_RETURN(const int size, PageSize(request->page_size()));
      return Assign(reader_.ListJobs(size, request->page_token()), page);
    });
  }

  grpc::Status CancelJob(ServerContext* call, const v1::CancelJobRequest* request,
                         v1::Job* job) override {
    return ChangeJob(call, &Cluster::CancelJob, request->job_id(), job);
  }

  grpc::Status PauseJob(ServerContext* call, const v1::PauseJobRequest* request,
                        v1::Job* job) override {
    return ChangeJob(call, &Cluster::PauseJob, request->job_id(), job);
  }

  grpc::Status ResumeJob(ServerContext* call, const v1::ResumeJobRequest* request,
                         v1::Job* job) override {
    return ChangeJob(call, &Cluster::ResumeJob, request->job_id(), job);
  }

  grpc::Status DeleteJob(ServerContext* call, const v1::DeleteJobRequest* request,
                         google::protobuf::Empty* /*response*/) override {
    return Serve(call, Role::kSubmitter, [&] {
      return loop_.Change([&](Cluster& cluster) { return cluster.DeleteJob(request->job_id()); });
    });
  }

  grpc::Status WatchJob(ServerContext* call, const v1::WatchJobRequest* request,
                        grpc::ServerWriter<v1::JobEvent>* writer) override {
    return Serve(call, Role::kViewer,
                 [&] { return Stream(*call, *request, &StoreReader::Events, true, *writer); });
  }

  grpc::Status StreamLogs(ServerContext* call, const v1::StreamLogsRequest* request,
                          grpc::ServerWriter<v1::LogLine>* writer) override {
    return Serve(call, Role::kViewer, [&] {
      return Stream(*call, *request, &StoreReader::LogLines, request->follow(), *writer);
    });
  }

  grpc::Status GetSparsity(ServerContext* call, const v1::GetSparsityRequest* request,
                           v1::JobSparsity* sparsity) override {
    return Serve(call, Role::kViewer, [&] {
      DSV_RETURN_IF_ERROR(CheckNotNegative("step", request->step()));
      return Assign(reader_.GetSparsity(request->job_id(), request->step()), sparsity);
    });
  }

  grpc::Status ListWorkers(ServerContext* call, const v1::ListWorkersRequest* request,
                           v1::ListWorkersResponse* page) override {
    return Serve(call, Role::kViewer, [&]() -> absl::Status {
      DSV_ASSIGN_OR_RETURN(const int size, PageSize(request->page_size()));
      return loop_.Inspect([&](Cluster& cluster) {
        *page = cluster.membership().List(size, request->page_token());
      });
    });
  }

  grpc::Status DrainWorker(ServerContext* call, const v1::DrainWorkerRequest* request,
                           v1::Worker* worker) override {
    return SetDrained(call, request->worker_id(), true, worker);
  }

  grpc::Status UndrainWorker(ServerContext* call, const v1::UndrainWorkerRequest* request,
                             v1::Worker* worker) override {
    return SetDrained(call, request->worker_id(), false, worker);
  }

 private:
  grpc::Status Serve(ServerContext* call, Role role, absl::FunctionRef<absl::Status()> handle) {
    const absl::Status admitted = Authorize(tokens_, *call, role);
    const absl::Status status = admitted.ok() ? handle() : admitted;
    // A status travels in a header, and clients drop those over 8 KB.
    constexpr size_t kMaxMessageBytes = 2000;
    return rpc::ToGrpcStatus({status.code(), status.message().substr(0, kMaxMessageBytes)});
  }

  absl::StatusOr<v1::Job> Create(const v1::CreateJobRequest& request) {
    if (request.request_id().size() > kMaxRequestIdBytes) {
      return absl::InvalidArgumentError(absl::StrCat("request_id is ", request.request_id().size(),
                                                     " bytes; allowed: ", kMaxRequestIdBytes));
    }
    Hardware hardware;
    DSV_RETURN_IF_ERROR(
        loop_.Inspect([&](Cluster& cluster) { hardware = cluster.membership().hardware(); }));
    absl::StatusOr<Candidate> candidate = Admit(request.spec(), roots_, hardware);
    v1::Job job;
    DSV_RETURN_IF_ERROR(loop_.Change([&](Cluster& cluster) {
      // A repeat is answered even if its data has gone since.
      if (std::optional<v1::Job> earlier = cluster.FindRequest(request.request_id())) {
        return Assign<v1::Job>(*std::move(earlier), &job);
      }
      DSV_RETURN_IF_ERROR(candidate.status());
      candidate->record.set_request_id(request.request_id());
      return Assign(cluster.CreateJob(*std::move(candidate), request.validate_only()), &job);
    }));
    return job.job_id().empty() ? job : reader_.GetJob(job.job_id());
  }

  grpc::Status ChangeJob(ServerContext* call, absl::Status (Cluster::*change)(const std::string&),
                         const std::string& job_id, v1::Job* job) {
    return Serve(call, Role::kSubmitter, [&] {
      DSV_RETURN_IF_ERROR(
          loop_.Change([&](Cluster& cluster) { return (cluster.*change)(job_id); }));
      return Assign(reader_.GetJob(job_id), job);
    });
  }

  grpc::Status SetDrained(ServerContext* call, const std::string& worker_id, bool drained,
                          v1::Worker* worker) {
    return Serve(call, Role::kSubmitter, [&] {
      return loop_.Change(
          [&](Cluster& cluster) { return Assign(cluster.SetDrained(worker_id, drained), worker); });
    });
  }

  // Reads from the store at the client's pace, so a slow one misses nothing and costs no memory.
  template <typename Request, typename Read, typename Entry>
  absl::Status Stream(ServerContext& call, const Request& request, Read read, bool follow,
                      grpc::ServerWriter<Entry>& writer) {
    DSV_RETURN_IF_ERROR(CheckNotNegative("after_sequence", request.after_sequence()));
    const absl::Cleanup leave = [this] { --watchers_; };
    if (++watchers_ > kMaxWatchers) {
      return absl::ResourceExhaustedError(
          absl::StrCat("the limit of ", kMaxWatchers, " open watches and log streams is reached"));
    }
    for (int64_t after = request.after_sequence(); !call.IsCancelled();) {
      // The state is read first: if it is final, every entry has been committed.
      DSV_ASSIGN_OR_RETURN(const v1::Job job, reader_.GetJob(request.job_id()));
      DSV_ASSIGN_OR_RETURN(const std::vector<Entry> entries,
                           (reader_.*read)(request.job_id(), after, kStreamBatch));
      for (const Entry& entry : entries) {
        if (!writer.Write(entry)) return absl::CancelledError();
        after = entry.sequence();
      }
      if (std::ssize(entries) == kStreamBatch) continue;
      if (!follow || HasEnded(job.state())) return absl::OkStatus();
      if (!loop_.AwaitCommit()) return loop_.status();
    }
    return absl::CancelledError();
  }

  ControlLoop& loop_;
  StoreReader& reader_;
  const rpc::Tokens& tokens_;
  const PathRoots& roots_;
  std::atomic<int> watchers_ = 0;
};

}  // namespace

std::unique_ptr<grpc::Service> NewJobService(ControlLoop& loop, StoreReader& reader,
                                             const rpc::Tokens& tokens, const PathRoots& roots) {
  return std::make_unique<JobService>(loop, reader, tokens, roots);
}

}  // namespace dsv::coordinator
