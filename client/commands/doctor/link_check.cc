#include "client/commands/doctor/link_check.h"

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <absl/time/clock.h>

#include <algorithm>
#include <map>
#include <utility>

#include "client/format.h"
#include "common/rpc/endpoint.h"
#include "common/system/status_macros.h"

namespace dsv::client {
namespace {

constexpr char kLinks[] = "links";
// If there are more links than this, only the slow ones are listed.
constexpr size_t kMostListed = 28;
// A link is slow if its speed is under this share of the median.
constexpr double kSlowShare = 0.5;
constexpr absl::Duration kMostQueuedTime = absl::Seconds(30);
constexpr double kHangSeconds = 120;

std::string Speed(double gigabits) { return absl::StrFormat("%.3g Gb/s", gigabits); }

std::string Names(const std::vector<std::string>& workers) {
  constexpr size_t kMostNamed = 8;
  if (workers.size() <= kMostNamed) return absl::StrJoin(workers, ", ");
  return absl::StrCat(absl::StrJoin(workers.begin(), workers.begin() + kMostNamed, ", "), " and ",
                      workers.size() - kMostNamed, " more");
}

// Returns a status and a description for the network transport that a rank uses.
std::pair<const char*, std::string> Describe(const v1::RankNetwork& network) {
  const std::string& name = network.name();
  if (name == "Gloo") return {kOk, "CPU ranks use Gloo, over sockets"};
  if (name.empty()) return {kNote, "NCCL did not say which network it uses"};
  if (name == "Socket") {
    return {kNote,
            "NCCL has fallen back to sockets; for RDMA it needs libibverbs with its providers, "
            "/dev/infiniband, and no limit on locked memory"};
  }
  // RDMA plugins report all sorts of names, but GPUDirect always implies RDMA.
  if (network.gpu_direct())
    return {kOk, absl::StrCat("NCCL uses RDMA (", name, "), with GPUDirect")};
  if (name.find("IB") != std::string::npos) {
    return {kNote, absl::StrCat("NCCL uses RDMA (", name, "), but without GPUDirect")};
  }
  return {kNote, absl::StrCat("NCCL uses the plugin ", name, ", without GPUDirect")};
}

// Returns a link-test job for the usable workers, and adds a finding for each other worker.
v1::JobSpec TestFor(const std::vector<v1::Worker>& workers, std::vector<Finding>& findings) {
  const auto ready = [](const v1::Worker& worker) {
    return worker.state() == v1::WORKER_STATE_READY;
  };
  const auto any_ready = [&](const auto& test) {
    return std::ranges::any_of(workers,
                               [&](const v1::Worker& each) { return ready(each) && test(each); });
  };
  const auto has = [](v1::DeviceKind kind, const v1::Worker& worker) {
    return std::ranges::count(worker.slots(), kind, &v1::Slot::kind) > 0;
  };
  const bool gpus =
      any_ready([&](const v1::Worker& each) { return has(v1::DEVICE_KIND_GPU, each); });
  const v1::DeviceKind kind = gpus ? v1::DEVICE_KIND_GPU : v1::DEVICE_KIND_CPU;
  const bool networked =
      any_ready([](const v1::Worker& each) { return !rpc::IsLoopback(each.address()); });

  int tested = 0;
  std::map<std::string, std::vector<std::string>> left_out;
  for (const v1::Worker& worker : workers) {
    if (worker.state() == v1::WORKER_STATE_GONE || !has(kind, worker)) continue;
    if (!ready(worker)) {
      left_out["not ready"].push_back(worker.worker_id());
    } else if (networked && rpc::IsLoopback(worker.address())) {
      left_out["at a loopback address, which other machines cannot reach"].push_back(
          worker.worker_id());
    } else if (std::ranges::none_of(worker.slots(), &std::string::empty, &v1::Slot::job_id)) {
      left_out["with no free slot"].push_back(worker.worker_id());
    } else {
      ++tested;
    }
  }
  for (const auto& [why, names] : left_out) {
    findings.push_back({kLinks, kNote, absl::StrCat("not tested, ", why, ": ", Names(names))});
  }

  v1::JobSpec spec;
  spec.set_name("link test");
  spec.set_test_links(true);
  spec.mutable_parallel()->set_ranks(tested);
  spec.mutable_scheduling()->set_device(kind);
  spec.mutable_scheduling()->set_max_restarts(0);
  spec.mutable_scheduling()->set_hang_seconds(kHangSeconds);
  return spec;
}

absl::StatusOr<v1::Job> AwaitSuccess(JobClient& client, v1::Job job) {
  const absl::Time give_up = absl::Now() + kMostQueuedTime;
  while (!HasEnded(job.state()) && job.state() != v1::JOB_STATE_PAUSED &&
         (job.state() != v1::JOB_STATE_QUEUED || (job.attempt() == 0 && absl::Now() < give_up))) {
    absl::SleepFor(absl::Milliseconds(200));
    DSV_ASSIGN_OR_RETURN(job, client.Get(job.job_id()));
  }
  if (job.state() == v1::JOB_STATE_SUCCEEDED) return job;
  client.Cancel(job.job_id()).IgnoreError();
  return absl::AbortedError(absl::StrCat("the test did not finish: ", job.state_reason(),
                                         "; see `dsv logs ", job.job_id(), "`"));
}

absl::StatusOr<LinkCheck> RunTest(JobClient& client, std::vector<Finding>& left_out) {
  DSV_ASSIGN_OR_RETURN(const std::vector<v1::Worker> workers, client.Workers());
  const v1::JobSpec spec = TestFor(workers, left_out);
  if (const int ranks = spec.parallel().ranks(); ranks < 2) {
    return absl::FailedPreconditionError(
        absl::StrCat("the test needs two workers with a free slot, and found ", ranks));
  }
  DSV_ASSIGN_OR_RETURN(v1::Job job, client.Submit(spec));
  DSV_ASSIGN_OR_RETURN(job, AwaitSuccess(client, job));
  client.Delete(job.job_id()).IgnoreError();  // The job would expire anyway.
  std::vector<std::string> names;
  for (const v1::RankPlacement& placement : job.placements())
    names.push_back(placement.worker_id());
  return JudgeLinks(job.training().link_test(), names);
}

}  // namespace

LinkCheck JudgeLinks(const v1::LinkTest& test, const std::vector<std::string>& workers) {
  const int count = static_cast<int>(workers.size());
  if (count < 2 || test.networks_size() != count ||
      test.bytes_per_second_size() != count * (count - 1) / 2) {
    return {{{kLinks, kFailed, "the workers reported no test; they may be of an older release"}}};
  }
  LinkCheck check;
  std::map<std::pair<std::string, std::string>, std::vector<std::string>> by_network;
  for (int rank = 0; rank < count; ++rank) {
    by_network[Describe(test.networks(rank))].push_back(workers[rank]);
    for (int peer = 0; peer < rank; ++peer) {
      const double speed = test.bytes_per_second(static_cast<int>(check.links.size()));
      check.links.push_back({workers[peer], workers[rank], speed * 8e-9});
    }
  }
  for (const auto& [network, names] : by_network) {
    const std::string where = by_network.size() > 1 ? absl::StrCat("on ", Names(names), ", ") : "";
    check.findings.push_back({"network", network.first, where + network.second});
  }

  std::vector<WorkerLink> slowest_first = check.links;
  std::ranges::stable_sort(slowest_first, {}, &WorkerLink::gigabits_per_second);
  const double median = slowest_first[slowest_first.size() / 2].gigabits_per_second;
  check.findings.push_back(
      {kLinks, kOk,
       absl::StrCat(Plural(std::ssize(check.links), "pair"), " of ", Plural(count, "worker"), ": ",
                    Speed(slowest_first.front().gigabits_per_second), " to ",
                    Speed(slowest_first.back().gigabits_per_second), ", median ", Speed(median))});
  for (size_t i = 0; i < std::min(slowest_first.size(), kMostListed); ++i) {
    const auto& [from, to, speed] = slowest_first[i];
    const bool slow = speed < kSlowShare * median;
    if (!slow && slowest_first.size() > kMostListed) break;
    check.findings.push_back({absl::StrCat(from, " - ", to), slow ? kNote : kOk,
                              Speed(speed) + (slow ? ", under half of the median" : "")});
  }
  return check;
}

LinkCheck CheckLinks(JobClient& client) {
  std::vector<Finding> left_out;
  const absl::StatusOr<LinkCheck> tested = RunTest(client, left_out);
  LinkCheck check = tested.ok() ? *tested : LinkCheck{{Failure(kLinks, tested.status())}};
  check.findings.insert(check.findings.end(), left_out.begin(), left_out.end());
  return check;
}

}  // namespace dsv::client
