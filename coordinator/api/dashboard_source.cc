#include "coordinator/api/dashboard_source.h"

#include <limits>
#include <utility>

#include "common/status_macros.h"

namespace dsv::coordinator {
namespace {

class DashboardSource final : public dashboard::Source {
 public:
  DashboardSource(ControlLoop& loop, StoreReader& reader) : loop_(loop), reader_(reader) {}

  absl::StatusOr<std::vector<v1::Job>> Jobs(int ended) override {
    return reader_.OpenAndNewestJobs(ended);
  }

  absl::StatusOr<std::vector<v1::Worker>> Workers() override {
    v1::ListWorkersResponse all;
    DSV_RETURN_IF_ERROR(loop_.Inspect([&](Cluster& cluster) {
      all = cluster.membership().List(std::numeric_limits<int>::max(), "");
    }));
    return std::vector<v1::Worker>(all.workers().begin(), all.workers().end());
  }

  absl::StatusOr<v1::Job> Job(const std::string& job_id) override { return reader_.GetJob(job_id); }

  absl::StatusOr<std::vector<v1::JobEvent>> Events(const std::string& job_id, int64_t after,
                                                   int limit) override {
    return reader_.Events(job_id, after, limit);
  }

  absl::StatusOr<std::vector<v1::LogLine>> LogTail(const std::string& job_id, int64_t after,
                                                   int limit) override {
    return reader_.LogTail(job_id, after, limit);
  }

  absl::StatusOr<std::vector<int64_t>> SnapshotSteps(const std::string& job_id) override {
    return reader_.SnapshotSteps(job_id);
  }

  absl::StatusOr<v1::SparsitySnapshot> Snapshot(const std::string& job_id, int64_t step) override {
    DSV_ASSIGN_OR_RETURN(v1::JobSparsity sparsity, reader_.GetSparsity(job_id, step));
    if (!sparsity.has_snapshot()) return absl::NotFoundError("no heads were profiled by that step");
    return std::move(*sparsity.mutable_snapshot());
  }

  absl::StatusOr<v1::Layout> Layout(const std::string& job_id, int64_t version) override {
    return reader_.GetLayout(job_id, version);
  }

 private:
  ControlLoop& loop_;
  StoreReader& reader_;
};

}  // namespace

std::unique_ptr<dashboard::Source> NewDashboardSource(ControlLoop& loop, StoreReader& reader) {
  return std::make_unique<DashboardSource>(loop, reader);
}

}  // namespace dsv::coordinator
