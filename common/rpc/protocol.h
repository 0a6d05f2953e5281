#pragma once

#include <string>

#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "dsv/v1/worker_service.pb.h"

// Constants and helpers for the protocol in worker_service.proto.
namespace dsv::rpc {

inline constexpr int kWorkerProtocolVersion = 1;

inline bool SameRank(const v1::RankId& a, const v1::RankId& b) {
  return a.rank() == b.rank() && a.attempt() == b.attempt() && a.job_id() == b.job_id();
}

inline v1::RankId MakeRankId(const std::string& job_id, int attempt, int rank) {
  v1::RankId id;
  id.set_job_id(job_id);
  id.set_attempt(attempt);
  id.set_rank(rank);
  return id;
}

inline v1::RankId RankIdOf(const v1::RankAssignment& assignment) {
  return MakeRankId(assignment.job_id(), assignment.attempt(), assignment.rank());
}

// "JOB/ATTEMPT/RANK", for logs.
inline std::string RankName(const v1::RankId& id) {
  return absl::StrCat(id.job_id(), "/", id.attempt(), "/", id.rank());
}

inline google::protobuf::Timestamp ToTimestamp(absl::Time time) {
  const timespec parts = absl::ToTimespec(time);
  google::protobuf::Timestamp timestamp;
  timestamp.set_seconds(parts.tv_sec);
  timestamp.set_nanos(static_cast<int>(parts.tv_nsec));
  return timestamp;
}

}  // namespace dsv::rpc
