#include "client/job_client.h"

#include <absl/strings/str_cat.h>
#include <absl/time/clock.h>
#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>

#include <atomic>
#include <optional>
#include <random>
#include <stop_token>

#include "common/rpc/clock.h"
#include "common/rpc/status.h"
#include "common/system/status_macros.h"
#include "dsv/v1/job_service.grpc.pb.h"

namespace dsv::client {
namespace {

using Stub = v1::JobService::Stub;

constexpr absl::Duration kCallDeadline = absl::Seconds(60);
// CreateJob checks the job's storage, which can be slow, and queues nothing after this deadline.
constexpr absl::Duration kCreateDeadline = absl::Minutes(10);
constexpr absl::Duration kRetryPause = absl::Milliseconds(250);

// A coordinator that shuts down cancels its calls.
bool IsConnectionFault(const absl::Status& status) {
  return absl::IsUnavailable(status) || absl::IsCancelled(status) ||
         absl::IsDeadlineExceeded(status);
}

template <typename Request>
Request About(const std::string& job_id) {
  Request request;
  request.set_job_id(job_id);
  return request;
}

std::string RandomRequestId() {
  std::random_device random;
  std::string id;
  for (int i = 0; i < 4; ++i) absl::StrAppend(&id, absl::Hex(random(), absl::kZeroPad8));
  return id;
}

}  // namespace

class JobClient::Connection {
 public:
  Connection(Options options, std::vector<std::unique_ptr<Stub>> stubs)
      : options_(std::move(options)), stubs_(std::move(stubs)), reached_(stubs_.size() > 1) {}

  template <typename Request, typename Response>
  absl::StatusOr<Response> Call(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                             Response*),
                                const Request& request, absl::Duration deadline = kCallDeadline) {
    std::optional<absl::Time> give_up;
    while (true) {
      grpc::ClientContext context;
      context.set_deadline(absl::ToChronoTime(absl::Now() + deadline));
      const std::stop_callback cancel(closed_.get_token(), [&] { context.TryCancel(); });
      Response response;
      const size_t turn = turn_;
      const grpc::Status outcome = (StubFor(turn).*method)(&context, request, &response);
      if (deadline == kCreateDeadline && outcome.error_code() == grpc::DEADLINE_EXCEEDED) {
        return absl::DeadlineExceededError(
            "the job's storage was too slow to check in time; the job was not queued");
      }
      absl::Status status = Explain(outcome, turn);
      if (status.ok()) return response;
      if (!give_up) give_up = rpc::MonotonicNow() + options_.patience;
      if (!WorthRetrying(status) || rpc::MonotonicNow() > give_up) return status;
      absl::SleepFor(kRetryPause);
    }
  }

  template <typename Request, typename Item>
  absl::Status Stream(std::unique_ptr<grpc::ClientReader<Item>> (Stub::*method)(
                          grpc::ClientContext*, const Request&),
                      Request request, const std::function<void(const Item&)>& deliver) {
    while (true) {
      grpc::ClientContext context;
      const std::stop_callback cancel(closed_.get_token(), [&] { context.TryCancel(); });
      const size_t turn = turn_;
      const auto reader = (StubFor(turn).*method)(&context, request);
      for (Item item; reader->Read(&item);) {
        reached_ = true;
        request.set_after_sequence(item.sequence());
        deliver(item);
      }
      absl::Status status = Explain(reader->Finish(), turn);
      if (!WorthRetrying(status)) return status;
      AwaitReturn(status);
    }
  }

  void Close() { closed_.request_stop(); }

 private:
  Stub& StubFor(size_t turn) { return *stubs_[turn % stubs_.size()]; }

  // Converts a call's status. After a connection error, the next call tries the next coordinator.
  absl::Status Explain(const grpc::Status& outcome, size_t turn) {
    absl::Status status = rpc::FromGrpcStatus(outcome);
    if (!IsConnectionFault(status)) {
      reached_ = true;
      return status;
    }
    if (closed_.stop_requested()) return absl::CancelledError("the client was closed");
    turn_.compare_exchange_strong(turn, turn + 1);
    return absl::UnavailableError(absl::StrCat("cannot reach the coordinator at ",
                                               options_.channel.address, ": ", status.message()));
  }

  // Retry only if a coordinator has answered before, so that a wrong address fails at once.
  bool WorthRetrying(const absl::Status& status) const {
    return absl::IsUnavailable(status) && reached_;
  }

  void AwaitReturn(const absl::Status& fault) {
    if (options_.on_connection_change) options_.on_connection_change(fault);
    v1::ListWorkersRequest probe;
    probe.set_page_size(1);
    do {
      absl::SleepFor(kRetryPause);
    } while (absl::IsUnavailable(Call(&Stub::ListWorkers, probe).status()));
    if (closed_.stop_requested()) return;
    if (options_.on_connection_change) options_.on_connection_change(absl::OkStatus());
  }

  const Options options_;
  const std::vector<std::unique_ptr<Stub>> stubs_;
  std::atomic<size_t> turn_ = 0;
  std::stop_source closed_;
  std::atomic<bool> reached_;
};

absl::StatusOr<std::unique_ptr<JobClient>> JobClient::Create(Options options) {
  std::vector<rpc::ChannelOptions> coordinators = rpc::SplitByAddress(options.channel);
  std::vector<std::unique_ptr<Stub>> stubs;
  for (rpc::ChannelOptions& coordinator : coordinators) {
    coordinator.impatient = coordinators.size() > 1;
    DSV_ASSIGN_OR_RETURN(const auto channel, rpc::OpenChannel(coordinator));
    stubs.push_back(v1::JobService::NewStub(channel));
  }
  return std::unique_ptr<JobClient>(
      new JobClient(std::make_unique<Connection>(std::move(options), std::move(stubs))));
}

JobClient::JobClient(std::unique_ptr<Connection> connection) : connection_(std::move(connection)) {}

JobClient::~JobClient() = default;

absl::StatusOr<v1::Job> JobClient::Submit(const v1::JobSpec& spec, const std::string& request_id) {
  v1::CreateJobRequest request;
  *request.mutable_spec() = spec;
  request.set_request_id(request_id.empty() ? RandomRequestId() : request_id);
  // Make a read call first. Calls are retried only once the coordinator has answered, and CreateJob
  // must be retried if its reply is lost.
  if (const auto jobs = List(1); absl::IsUnavailable(jobs.status())) return jobs.status();
  absl::StatusOr<v1::Job> job = connection_->Call(&Stub::CreateJob, request, kCreateDeadline);
  if (!absl::IsUnavailable(job.status())) return job;
  return absl::UnavailableError(
      absl::StrCat(job.status().message(), "\nThe job may have been queued. With --request-id ",
                   request.request_id(), ", submitting it again cannot queue it twice."));
}

absl::StatusOr<v1::Job> JobClient::Validate(const v1::JobSpec& spec) {
  v1::CreateJobRequest request;
  *request.mutable_spec() = spec;
  request.set_validate_only(true);
  return connection_->Call(&Stub::CreateJob, request, kCreateDeadline);
}

absl::StatusOr<v1::Job> JobClient::Get(const std::string& job_id) {
  return connection_->Call(&Stub::GetJob, About<v1::GetJobRequest>(job_id));
}

absl::StatusOr<std::vector<v1::Job>> JobClient::List(int limit) {
  std::vector<v1::Job> jobs;
  v1::ListJobsRequest request;
  do {
    if (limit > 0) request.set_page_size(limit - static_cast<int>(jobs.size()));
    DSV_ASSIGN_OR_RETURN(const auto page, connection_->Call(&Stub::ListJobs, request));
    jobs.insert(jobs.end(), page.jobs().begin(), page.jobs().end());
    request.set_page_token(page.next_page_token());
  } while (!request.page_token().empty() && (limit == 0 || std::ssize(jobs) < limit));
  return jobs;
}

absl::StatusOr<v1::Job> JobClient::Cancel(const std::string& job_id) {
  return connection_->Call(&Stub::CancelJob, About<v1::CancelJobRequest>(job_id));
}

absl::StatusOr<v1::Job> JobClient::CancelWithoutCheckpoint(const std::string& job_id) {
  auto request = About<v1::CancelJobRequest>(job_id);
  request.set_no_checkpoint(true);
  return connection_->Call(&Stub::CancelJob, request);
}

absl::StatusOr<v1::Job> JobClient::Pause(const std::string& job_id) {
  return connection_->Call(&Stub::PauseJob, About<v1::PauseJobRequest>(job_id));
}

absl::StatusOr<v1::Job> JobClient::Resume(const std::string& job_id) {
  return connection_->Call(&Stub::ResumeJob, About<v1::ResumeJobRequest>(job_id));
}

absl::Status JobClient::Delete(const std::string& job_id) {
  return connection_->Call(&Stub::DeleteJob, About<v1::DeleteJobRequest>(job_id)).status();
}

absl::StatusOr<v1::JobSparsity> JobClient::Sparsity(const std::string& job_id, int64_t step) {
  auto request = About<v1::GetSparsityRequest>(job_id);
  request.set_step(step);
  return connection_->Call(&Stub::GetSparsity, request);
}

absl::StatusOr<std::vector<v1::Worker>> JobClient::Workers() {
  std::vector<v1::Worker> workers;
  v1::ListWorkersRequest request;
  do {
    DSV_ASSIGN_OR_RETURN(const auto page, connection_->Call(&Stub::ListWorkers, request));
    workers.insert(workers.end(), page.workers().begin(), page.workers().end());
    request.set_page_token(page.next_page_token());
  } while (!request.page_token().empty());
  return workers;
}

absl::StatusOr<v1::Worker> JobClient::Drain(const std::string& worker_id) {
  v1::DrainWorkerRequest request;
  request.set_worker_id(worker_id);
  return connection_->Call(&Stub::DrainWorker, request);
}

absl::StatusOr<v1::Worker> JobClient::Undrain(const std::string& worker_id) {
  v1::UndrainWorkerRequest request;
  request.set_worker_id(worker_id);
  return connection_->Call(&Stub::UndrainWorker, request);
}

absl::Status JobClient::Watch(const std::string& job_id, int64_t after_sequence,
                              const std::function<void(const v1::JobEvent&)>& on_event) {
  auto request = About<v1::WatchJobRequest>(job_id);
  request.set_after_sequence(after_sequence);
  return connection_->Stream(&Stub::WatchJob, request, on_event);
}

absl::Status JobClient::Logs(const std::string& job_id, bool follow,
                             const std::function<void(const v1::LogLine&)>& on_line) {
  auto request = About<v1::StreamLogsRequest>(job_id);
  request.set_follow(follow);
  return connection_->Stream(&Stub::StreamLogs, request, on_line);
}

void JobClient::Close() { connection_->Close(); }

bool HasEnded(v1::JobState state) {
  return state == v1::JOB_STATE_SUCCEEDED || state == v1::JOB_STATE_FAILED ||
         state == v1::JOB_STATE_CANCELLED;
}

}  // namespace dsv::client
