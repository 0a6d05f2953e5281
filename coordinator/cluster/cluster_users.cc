// The methods of Cluster that handle users' requests about jobs.

#include "absl/random/random.h"
#include "absl/strings/str_cat.h"
#include "common/system/printable.h"
#include "common/system/status_macros.h"
#include "coordinator/cluster/cluster.h"
#include "coordinator/store/job_record.h"

namespace dsv::coordinator {
namespace {

std::string NameOf(const rpc::User& user) { return user.name.empty() ? "a user" : user.name; }

absl::Status CheckLimits(const v1::JobSpec& spec, const rpc::User& user) {
  if (user.max_priority && spec.scheduling().priority() > *user.max_priority) {
    return absl::PermissionDeniedError(absl::StrCat(
        "scheduling.priority is ", spec.scheduling().priority(), "; allowed for ", user.name,
        ": at most ", *user.max_priority, ", which is their max_priority in the tokens file"));
  }
  if (user.max_gpus && MinRanks(spec) > *user.max_gpus) {
    return absl::PermissionDeniedError(
        absl::StrCat("the job needs ", MinRanks(spec), " ranks; allowed for ", user.name,
                     ": at most ", *user.max_gpus, ", which is their max_gpus in the tokens file"));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<v1::Job> Cluster::CreateJob(Candidate candidate, bool validate_only,
                                           const rpc::User& user) {
  JobRecord& record = candidate.record;
  record.mutable_job()->set_owner(user.name);
  DSV_RETURN_IF_ERROR(CheckLimits(record.job().spec(), user));
  DSV_RETURN_IF_ERROR(CheckRoomFor(record));
  // A job that reuses another job's folder eventually deletes that job's checkpoints, so the user
  // needs the right to change that job.
  if (const absl::Status status = CheckOwner(record.previous_owner(), user); !status.ok()) {
    return absl::PermissionDeniedError(absl::StrCat(
        "output is ", Printable(record.job().spec().output()), ", whose ", status.message()));
  }
  // A lock in the folder reveals jobs of other coordinators, and jobs that use another path to it.
  // Ignore the lock if its job has ended here, since that job may not have released it yet.
  if (const std::optional<JobRecord> holder = context_.store.FindJob(record.previous_owner());
      candidate.output_in_use && !(holder && HasEnded(holder->job().state()))) {
    return absl::AlreadyExistsError(absl::StrCat(
        "output is ", Printable(record.job().spec().output()), ", which job ",
        Printable(record.previous_owner()), holder ? "" : " of another coordinator", " is using"));
  }
  DSV_RETURN_IF_ERROR(candidate.objection);
  if (validate_only) return record.job();

  const std::string job_id = NewJobId();
  record.mutable_job()->set_job_id(job_id);
  if (record.job().spec().output().empty()) {
    record.mutable_job()->mutable_spec()->set_output(options_.runs_folder / job_id);
  }
  record.set_queue_position(++last_queue_position_);
  Job& job = jobs_.Add(std::move(record), context_);
  // Save now, so that a retry or a job with the same output finds this job before the next commit.
  job.Save();
  return job.record().job();
}

absl::StatusOr<std::optional<v1::Job>> Cluster::FindRequest(const std::string& request_id,
                                                            const std::string& digest,
                                                            const rpc::User& user) {
  if (request_id.empty()) return std::nullopt;
  const std::optional<JobRecord> record = context_.store.FindRequest(request_id);
  if (!record) return std::nullopt;
  const bool same_user = record->job().owner().empty() || record->job().owner() == user.name;
  if (same_user && (record->request_digest().empty() || record->request_digest() == digest)) {
    return record->job();
  }
  return absl::AlreadyExistsError(absl::StrCat(
      "request_id is '", Printable(request_id), "', which made job ", record->job().job_id(),
      same_user ? " from another spec" : " for another user", "; give each job its own"));
}

absl::Status Cluster::CancelJob(const std::string& job_id, bool checkpoint, const rpc::User& user) {
  DSV_RETURN_IF_ERROR(CheckOwner(job_id, user));
  const absl::StatusOr<Job*> job = FindOpenJob(job_id);
  if (job.ok()) {
    (*job)->Cancel(checkpoint, NameOf(user));
    (*job)->Save();
    return absl::OkStatus();
  }
  const std::optional<JobRecord> ended = context_.store.FindJob(job_id);
  return ended && ended->job().state() == v1::JOB_STATE_CANCELLED ? absl::OkStatus() : job.status();
}

absl::Status Cluster::PauseJob(const std::string& job_id, const rpc::User& user) {
  DSV_RETURN_IF_ERROR(CheckOwner(job_id, user));
  DSV_ASSIGN_OR_RETURN(Job* const job, FindOpenJob(job_id));
  return job->Pause(NameOf(user));
}

absl::Status Cluster::ResumeJob(const std::string& job_id, const rpc::User& user) {
  DSV_RETURN_IF_ERROR(CheckOwner(job_id, user));
  const absl::StatusOr<Job*> open = FindOpenJob(job_id);
  if (open.ok()) return (*open)->Resume(++last_queue_position_, NameOf(user));
  std::optional<JobRecord> ended = context_.store.FindJob(job_id);
  if (!ended || ended->job().state() != v1::JOB_STATE_FAILED) return open.status();
  DSV_RETURN_IF_ERROR(CheckRoomFor(*ended));
  Job& job = jobs_.Add(*std::move(ended), context_);
  DSV_RETURN_IF_ERROR(job.Resume(++last_queue_position_, NameOf(user)));
  job.Save();
  return absl::OkStatus();
}

absl::Status Cluster::DeleteJob(const std::string& job_id, const rpc::User& user) {
  DSV_RETURN_IF_ERROR(CheckOwner(job_id, user));
  const absl::StatusOr<Job*> job = FindOpenJob(job_id);
  if (job.ok()) {
    return absl::FailedPreconditionError(
        absl::StrCat("job ", job_id, " is ", StateName((*job)->state()), "; cancel it first"));
  }
  if (absl::IsNotFound(job.status())) return job.status();
  jobs_.Erase(job_id);
  context_.store.DeleteJob(job_id);
  return absl::OkStatus();
}

absl::StatusOr<Job*> Cluster::FindOpenJob(const std::string& job_id) {
  if (Job* const job = jobs_.Find(job_id); job != nullptr && !HasEnded(job->state())) return job;
  const std::optional<JobRecord> ended = context_.store.FindJob(job_id);
  if (!ended) return NoSuchJob(job_id);
  return absl::FailedPreconditionError(
      absl::StrCat("job ", job_id, " has ended: ", StateName(ended->job().state())));
}

absl::Status Cluster::CheckOwner(const std::string& job_id, const rpc::User& user) {
  if (user.admin) return absl::OkStatus();
  const std::string owner = context_.store.FindJob(job_id).value_or(JobRecord()).job().owner();
  if (owner.empty() || owner == user.name) return absl::OkStatus();
  return absl::PermissionDeniedError(
      absl::StrCat("job ", job_id, " belongs to ", owner, "; ", user.name, " may only view it"));
}

absl::Status Cluster::CheckRoomFor(const JobRecord& record) {
  const std::string& output = record.job().spec().output();
  if (const auto rivals = context_.store.OpenJobsWithOutput(output, record.real_output());
      !rivals.empty()) {
    return absl::AlreadyExistsError(absl::StrCat("output is ", Printable(output), ", which job ",
                                                 rivals.front().job().job_id(), " is using"));
  }
  if (std::ssize(open_jobs()) < options_.max_open_jobs) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrCat("the queue is full: ", open_jobs().size(), " jobs have not ended yet"));
}

std::string Cluster::NewJobId() {
  // An id has no vowels, so it spells no word, and starts with a letter, so it is never a number.
  constexpr std::string_view kSymbols = "bcdfghjkmnpqrstvwxz23456789";
  constexpr size_t kLetters = 19;
  constexpr size_t kLength = 8;
  absl::BitGen random;
  std::string job_id;
  do {
    job_id = kSymbols[absl::Uniform<size_t>(random, 0, kLetters)];
    while (job_id.size() < kLength) {
      job_id += kSymbols[absl::Uniform<size_t>(random, 0, kSymbols.size())];
    }
  } while (context_.store.FindJob(job_id));
  return job_id;
}

}  // namespace dsv::coordinator
