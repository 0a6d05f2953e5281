
#include <algorithm>
#include <atomic>

#include "absl/cleanup/cleanup.h"
#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "common/job/job_spec.h"
#include "common/rpc/clock.h"
#include "common/rpc/status.h"
#include "common/system/log.h"
#include "common/system/status_macros.h"
#include "coordinator/api/authorize.h"
#include "coordinator/api/services.h"
#include "coordinator/store/job_record.h"
#include "dsv/v1/job_service.grpc.pb.h"

namespace dsv::coordinator {
namespace {

using grpc::ServerContext;
using rpc::Role;
using rpc::User;

constexpr int kDefaultPageSize = 100;
constexpr int kMaxPageSize = 1000;
constexpr size_t kMaxRequestIdBytes = 128;
constexpr int64_t kStreamBatch = 256;

absl::Status CheckNotNegative(const char* field, int64_t value) {
  if (value >= 0) return absl::OkStatus();
  return Invalid(field, " is ", value, "; allowed: 0 or more");
}

absl::StatusOr<int> PageSize(int asked) {
  DSV_RETURN_IF_ERROR(CheckNotNegative("page_size", asked));
  return asked == 0 ? kDefaultPageSize : std::min(asked, kMaxPageSize);
}

// Fails if the client has given up or is about to, so that no job is queued without its knowledge.
absl::Status CheckStillAwaited(const ServerContext& call, absl::Duration checking_took) {
  const absl::Duration left = absl::FromChrono(call.deadline()) - absl::Now();
  if (!call.IsCancelled() && left > std::min(checking_took / 10, absl::Seconds(2))) {
    return absl::OkStatus();
  }
  return absl::DeadlineExceededError(
      "the job's storage was too slow to check in time; the job was not queued");
}

template <typename Message>
absl::Status Assign(absl::StatusOr<Message> result, Message* response) {
  DSV_ASSIGN_OR_RETURN(*response, std::move(result));
  return absl::OkStatus();
}

class JobService final : public v1::JobService::Service {
 public:
  JobService(const Leadership& leadership, const rpc::Listener& listener, const PathRoots& roots)
      : leadership_(leadership), listener_(listener), roots_(roots) {}

  grpc::Status CreateJob(ServerContext* call, const v1::CreateJobRequest* request,
                         v1::Job* job) override {
    // Act logs `job_id` after the handler has set it.
    std::string job_id;
    const char* const action = request->validate_only() ? "validate" : "submit";
    return Act(call, Role::kSubmitter, action, job_id,
               [&](Leader& leader, const User& user) -> absl::Status {
                 DSV_ASSIGN_OR_RETURN(*job, Create(leader, *call, *request, user));
                 job_id = job->job_id();
                 return absl::OkStatus();
               });
  }

  grpc::Status ParseJobFile(ServerContext* call, const v1::ParseJobFileRequest* request,
                            v1::JobSpec* spec) override {
    return Serve(call, Role::kSubmitter, [&](Leader& /*leader*/) {
      return Assign(ParseJobYaml(request->text(), std::nullopt), spec);
    });
  }

  grpc::Status GetJob(ServerContext* call, const v1::GetJobRequest* request,
                      v1::Job* job) override {
    return Serve(call, Role::kViewer, [&](Leader& leader) {
      return Assign(leader.reader->GetJob(request->job_id()), job);
    });
  }

  grpc::Status ListJobs(ServerContext* call, const v1::ListJobsRequest* request,
                        v1::ListJobsResponse* page) override {
    return Serve(call, Role::kViewer, [&](Leader& leader) -> absl::Status {
      DSV_ASSIGN_OR_RETURN(const int size, PageSize(request->page_size()));
      return Assign(leader.reader->ListJobs(size, request->page_token()), page);
    });
  }

  grpc::Status CancelJob(ServerContext* call, const v1::CancelJobRequest* request,
                         v1::Job* job) override {
    return ChangeJob(call, "cancel", request->job_id(), job,
                     [&](Cluster& cluster, const std::string& job_id, const User& user) {
                       return cluster.CancelJob(job_id, !request->no_checkpoint(), user);
                     });
  }

  grpc::Status PauseJob(ServerContext* call, const v1::PauseJobRequest* request,
                        v1::Job* job) override {
    return ChangeJob(call, "pause", request->job_id(), job, &Cluster::PauseJob);
  }

  grpc::Status ResumeJob(ServerContext* call, const v1::ResumeJobRequest* request,
                         v1::Job* job) override {
    return ChangeJob(call, "resume", request->job_id(), job, &Cluster::ResumeJob);
  }

  grpc::Status DeleteJob(ServerContext* call, const v1::DeleteJobRequest* request,
                         google::protobuf::Empty* /*response*/) override {
    return ChangeJob(call, "delete", request->job_id(), nullptr, &Cluster::DeleteJob);
  }

  grpc::Status WatchJob(ServerContext* call, const v1::WatchJobRequest* request,
                        grpc::ServerWriter<v1::JobEvent>* writer) override {
    return Serve(call, Role::kViewer, [&](Leader& leader) {
      return Stream(leader, *call, *request, &StoreReader::Events, true, *writer);
    });
  }

  grpc::Status StreamLogs(ServerContext* call, const v1::StreamLogsRequest* request,
                          grpc::ServerWriter<v1::LogLine>* writer) override {
    return Serve(call, Role::kViewer, [&](Leader& leader) {
      return Stream(leader, *call, *request, &StoreReader::LogLines, request->follow(), *writer);
    });
  }

  grpc::Status GetSparsity(ServerContext* call, const v1::GetSparsityRequest* request,
                           v1::JobSparsity* sparsity) override {
    return Serve(call, Role::kViewer, [&](Leader& leader) {
      DSV_RETURN_IF_ERROR(CheckNotNegative("step", request->step()));
      return Assign(leader.reader->GetSparsity(request->job_id(), request->step()), sparsity);
    });
  }

  grpc::Status ListWorkers(ServerContext* call, const v1::ListWorkersRequest* request,
                           v1::ListWorkersResponse* page) override {
    return Serve(call, Role::kViewer, [&](Leader& leader) -> absl::Status {
      DSV_ASSIGN_OR_RETURN(const int size, PageSize(request->page_size()));
      return leader.loop.Inspect([&](Cluster& cluster) {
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
  grpc::Status Serve(ServerContext* call, Role role,
                     absl::FunctionRef<absl::Status(Leader&)> handle) {
    return Answer(Authorize(listener_, *call, role).status(), handle);
  }

  // Serves a call that changes something, and logs who asked for what, even if it was refused.
  grpc::Status Act(ServerContext* call, Role role, const char* action, const std::string& target,
                   absl::FunctionRef<absl::Status(Leader&, const User&)> handle) {
    constexpr size_t kMaxTargetBytes = 256;
    const absl::StatusOr<User> user = Authorize(listener_, *call, role);
    grpc::Status status =
        Answer(user.status(), [&](Leader& leader) { return handle(leader, *user); });
    // Log only known users' refused calls, so that strangers cannot fill the log.
    if (const absl::StatusOr<User> known =
            user.ok() ? user : Authorize(listener_, *call, Role::kViewer);
        known.ok()) {
      LogInfo("request", {{"user", known->name},
                          {"action", action},
                          {"target", target.substr(0, kMaxTargetBytes)},
                          {"outcome", status.ok() ? "done" : status.error_message()}});
    }
    return status;
  }

  grpc::Status Answer(const absl::Status& admitted,
                      absl::FunctionRef<absl::Status(Leader&)> handle) {
    const auto leader = admitted.ok() ? leadership_.Get() : admitted;
    const absl::Status status = leader.ok() ? handle(**leader) : leader.status();
    // gRPC sends a status in a header, and clients drop headers over 8 KB.
    constexpr size_t kMaxMessageBytes = 2000;
    return rpc::ToGrpcStatus({status.code(), status.message().substr(0, kMaxMessageBytes)});
  }

  absl::StatusOr<v1::Job> Create(Leader& leader, const ServerContext& call,
                                 const v1::CreateJobRequest& request, const User& user) {
    if (request.request_id().size() > kMaxRequestIdBytes) {
      return Invalid("request_id is ", request.request_id().size(),
                     " bytes; allowed: ", kMaxRequestIdBytes);
    }
    const std::string digest = rpc::Sha256(request.spec().SerializeAsString());
    Hardware hardware;
    absl::StatusOr<std::optional<v1::Job>> earlier;
    DSV_RETURN_IF_ERROR(leader.loop.Inspect([&](Cluster& cluster) {
      hardware = cluster.membership().hardware();
      earlier = cluster.FindRequest(request.request_id(), digest, user);
    }));
    DSV_RETURN_IF_ERROR(earlier.status());
    // Skip the checks for a repeated request, since the job's storage may have gone since.
    const absl::Time start = rpc::MonotonicNow();
    absl::StatusOr<Candidate> candidate = earlier->has_value()
                                              ? absl::AbortedError("the job has been deleted")
                                              : Admit(request.spec(), roots_, hardware);
    const absl::Duration checking_took = rpc::MonotonicNow() - start;
    v1::Job job;
    DSV_RETURN_IF_ERROR(leader.loop.Change([&](Cluster& cluster) -> absl::Status {
      DSV_ASSIGN_OR_RETURN(std::optional<v1::Job> repeated,
                           cluster.FindRequest(request.request_id(), digest, user));
      if (repeated) return Assign<v1::Job>(*std::move(repeated), &job);
      DSV_RETURN_IF_ERROR(candidate.status());
      DSV_RETURN_IF_ERROR(CheckStillAwaited(call, checking_took));
      candidate->record.set_request_id(request.request_id());
      if (!request.request_id().empty()) candidate->record.set_request_digest(digest);
      return Assign(cluster.CreateJob(*std::move(candidate), request.validate_only(), user), &job);
    }));
    return job.job_id().empty() ? job : leader.reader->GetJob(job.job_id());
  }

  // Sets `job`, unless it is null, to the job as it is after the change.
  grpc::Status ChangeJob(
      ServerContext* call, const char* action, const std::string& job_id, v1::Job* job,
      const std::function<absl::Status(Cluster&, const std::string&, const User&)>& change) {
    return Act(call, Role::kSubmitter, action, job_id, [&](Leader& leader, const User& user) {
      DSV_RETURN_IF_ERROR(
          leader.loop.Change([&](Cluster& cluster) { return change(cluster, job_id, user); }));
      return job == nullptr ? absl::OkStatus() : Assign(leader.reader->GetJob(job_id), job);
    });
  }

  grpc::Status SetDrained(ServerContext* call, const std::string& worker_id, bool drained,
                          v1::Worker* worker) {
    return Act(call, Role::kAdmin, drained ? "drain" : "undrain", worker_id,
               [&](Leader& leader, const User&) {
                 return leader.loop.Change([&](Cluster& cluster) {
                   return Assign(cluster.SetDrained(worker_id, drained), worker);
                 });
               });
  }

  // Reads from the store at the client's pace, so a slow client misses nothing and needs no buffer.
  template <typename Request, typename Read, typename Entry>
  absl::Status Stream(Leader& leader, ServerContext& call, const Request& request, Read read,
                      bool follow, grpc::ServerWriter<Entry>& writer) {
    DSV_RETURN_IF_ERROR(CheckNotNegative("after_sequence", request.after_sequence()));
    const absl::Cleanup leave = [this] { --watchers_; };
    if (++watchers_ > kMaxWatchers) {
      return absl::ResourceExhaustedError(
          absl::StrCat("the limit of ", kMaxWatchers, " open watches and log streams is reached"));
    }
    for (int64_t after = request.after_sequence(); !call.IsCancelled();) {
      // The state is read first: if it is final, every entry has been committed.
      DSV_ASSIGN_OR_RETURN(const v1::Job job, leader.reader->GetJob(request.job_id()));
      DSV_ASSIGN_OR_RETURN(const std::vector<Entry> entries,
                           (*leader.reader.*read)(request.job_id(), after, kStreamBatch));
      for (const Entry& entry : entries) {
        if (!writer.Write(entry)) return absl::CancelledError();
        after = entry.sequence();
      }
      if (std::ssize(entries) == kStreamBatch) continue;
      if (!follow || HasEnded(job.state())) return absl::OkStatus();
      if (!leader.loop.AwaitCommit()) return leader.loop.status();
    }
    return absl::CancelledError();
  }

  const Leadership& leadership_;
  const rpc::Listener& listener_;
  const PathRoots& roots_;
  std::atomic<int> watchers_ = 0;
};

}  // namespace

std::unique_ptr<grpc::Service> NewJobService(const Leadership& leadership,
                                             const rpc::Listener& listener,
                                             const PathRoots& roots) {
  return std::make_unique<JobService>(leadership, listener, roots);
}

}  // namespace dsv::coordinator
