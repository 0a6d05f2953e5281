// Drives one real dsv-coordinator with simulated workers and a long queue, and prints its
// latencies, CPU time and memory as JSON. Usage: coordinator_load [WORKERS [JOBS [SECONDS]]]

#include <fcntl.h>
#include <grpcpp/channel.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <ctime>
#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "absl/time/clock.h"
#include "benchmarks/cpp/simulated_worker.h"
#include "common/rpc/channel.h"
#include "common/system/files.h"
#include "common/system/install_paths.h"
#include "dsv/v1/job_service.grpc.pb.h"

namespace dsv {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::ordered_json;

constexpr int kRanksPerJob = 128;
constexpr int kFillThreads = 32;
constexpr absl::Duration kWarmUp = absl::Seconds(20);
constexpr absl::Duration kCallPause = absl::Milliseconds(40);

void Require(bool holds, const std::string& otherwise) {
  if (!holds) throw std::runtime_error(otherwise);
}

class Latencies {
 public:
  void Add(absl::Duration latency) {
    const std::lock_guard lock(mutex_);
    milliseconds_.push_back(absl::ToDoubleMilliseconds(latency));
  }

  // Summarises the latencies that were added since the last call.
  Json Take() {
    const std::lock_guard lock(mutex_);
    std::vector<double> sorted = std::exchange(milliseconds_, {});
    if (sorted.empty()) return {{"count", 0}};
    std::ranges::sort(sorted);
    return {{"count", sorted.size()},
            {"p50_ms", sorted[sorted.size() / 2]},
            {"p99_ms", sorted[sorted.size() * 99 / 100]},
            {"max_ms", sorted.back()}};
  }

 private:
  std::mutex mutex_;
  std::vector<double> milliseconds_;
};

// `field` is one of /proc/PID/status.
double Megabytes(pid_t pid, const std::string& field) {
  const std::string status = *ReadFile(absl::StrCat("/proc/", pid, "/status"));
  return std::stod(status.substr(status.find(field + ":") + field.size() + 1)) * 1024 / 1e6;
}

absl::Duration CpuTime(pid_t pid) {
  clockid_t clock = 0;
  timespec used{};
  Require(clock_getcpuclockid(pid, &clock) == 0 && clock_gettime(clock, &used) == 0,
          "the coordinator has ended");
  return absl::DurationFromTimespec(used);
}

// A 14B model on one clip of 131,072 tokens. No trainer runs, so the clip's file is empty.
v1::JobSpec WriteJob(const fs::path& folder) {
  std::ofstream(folder / "clip").flush();
  std::ofstream(folder / "manifest.json") << R"({
    "format": "dsv-prepared", "format_version": 1, "space": "latent", "channels": 16,
    "text_dim": 4096, "text_tokens": 512, "empty_text": "clip",
    "clips": [{"source": "", "caption": "", "file": "clip", "shape": [16, 32, 128, 128],
               "split": "train"}]})";
  v1::JobSpec spec;
  spec.set_data(folder);
  spec.set_steps(1'000'000);
  spec.mutable_model()->set_preset("wan-14b");
  spec.mutable_parallel()->set_ranks(kRanksPerJob);
  return spec;
}

class Load {
 public:
  Load(const std::string& address, const v1::JobSpec& spec)
      : address_(address), stub_(v1::JobService::NewStub(*rpc::OpenChannel({address}))) {
    *request_.mutable_spec() = spec;
  }

  void AddWorkers(int count) {
    while (std::ssize(workers_) < count) {
      workers_.emplace_back(address_, static_cast<int>(workers_.size()),
                            [this](absl::Duration latency) { layouts_.Add(latency); });
    }
    driver_ = std::jthread([this](const std::stop_token& stop) {
      while (!stop.stop_requested()) {
        for (SimulatedWorker& worker : workers_) failures_ += !worker.Tick(absl::Now());
        absl::SleepFor(absl::Milliseconds(20));
      }
    });
  }

  void AddJobs(int count) {
    job_ids_.resize(count);
    std::atomic<int> next = 0;
    std::vector<std::jthread> threads(kFillThreads);
    for (std::jthread& thread : threads) {
      thread = std::jthread([&] {
        for (int index = next++; index < count && failures_ == 0; index = next++) {
          job_ids_[index] = Submit();
        }
      });
    }
    threads.clear();
    RequireNoFailure();
  }

  // Submits and gets jobs, one call at a time.
  Json Measure(absl::Duration duration) {
    layouts_.Take();
    Latencies submits;
    Latencies gets;
    std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): runs must repeat.
    for (const absl::Time end = absl::Now() + duration; absl::Now() < end;) {
      const absl::Time start = absl::Now();
      Submit();
      const absl::Time submitted = absl::Now();
      Get(job_ids_[random() % job_ids_.size()]);
      gets.Add(absl::Now() - submitted);
      submits.Add(submitted - start);
      absl::SleepFor(kCallPause);
    }
    RequireNoFailure();
    return {{"running_jobs",
             std::ranges::count_if(job_ids_,
                                   [&](const std::string& id) { return Get(id).has_last_step(); })},
            {"submit", submits.Take()},
            {"get", gets.Take()},
            {"statistics_to_layout", layouts_.Take()}};
  }

 private:
  void RequireNoFailure() const {
    Require(failures_ == 0, "a call failed, or a worker's lease lapsed; is the machine idle?");
  }

  std::string Submit() {
    grpc::ClientContext call;
    v1::Job job;
    const grpc::Status status = stub_->CreateJob(&call, request_, &job);
    if (!status.ok() && failures_++ == 0) std::cerr << status.error_message() << '\n';
    return job.job_id();
  }

  v1::Job Get(const std::string& job_id) {
    grpc::ClientContext call;
    v1::GetJobRequest request;
    request.set_job_id(job_id);
    v1::Job job;
    failures_ += !stub_->GetJob(&call, request, &job).ok();
    return job;
  }

  std::string address_;
  std::unique_ptr<v1::JobService::Stub> stub_;
  v1::CreateJobRequest request_;
  std::vector<std::string> job_ids_;
  std::atomic<int64_t> failures_ = 0;
  Latencies layouts_;
  std::deque<SimulatedWorker> workers_;
  std::jthread driver_;
};

Json Run(int workers, int jobs, absl::Duration duration) {
  const fs::path program = FindProgram("dsv-coordinator").value();
  const fs::path folder = fs::temp_directory_path() / absl::StrCat("dsv-load-", getpid());
  fs::create_directories(folder);
  const absl::Cleanup remove = [&] { fs::remove_all(folder); };
  const UniqueFd log = OpenFile(folder / "log", O_WRONLY | O_CREAT).value();
  const std::unique_ptr<Subprocess> coordinator =
      Subprocess::Spawn({.argv = {program, "--state-dir", folder, "--listen", "127.0.0.1:0",
                                  "--http-listen", "127.0.0.1:0", "--insecure", "--address-file",
                                  folder / "address", "--max-open-jobs", "1000000"},
                         .descriptors = {{STDERR_FILENO, log.get()}}})
          .value();
  while (!fs::exists(folder / "address")) {
    Require(!coordinator->WaitFor(absl::Milliseconds(10)), *ReadFile(folder / "log"));
  }

  Load load(Json::parse(*ReadFile(folder / "address"))["grpc"], WriteJob(folder));
  load.AddWorkers(workers);
  load.AddJobs(jobs);
  absl::SleepFor(kWarmUp);
  Json result = {{"workers", workers}, {"gpus", workers * SimulatedWorker::kGpus}, {"jobs", jobs}};
  const double before = Megabytes(coordinator->pid(), "VmRSS");
  const absl::Duration cpu_before = CpuTime(coordinator->pid());
  const absl::Time start = absl::Now();
  result.update(load.Measure(duration));
  result["cores"] =
      absl::FDivDuration(CpuTime(coordinator->pid()) - cpu_before, absl::Now() - start);
  result["memory_mb"] = {{"before", before},
                         {"after", Megabytes(coordinator->pid(), "VmRSS")},
                         {"peak", Megabytes(coordinator->pid(), "VmHWM")}};
  return result;
}

}  // namespace
}  // namespace dsv

int main(int argc, char** argv) try {
  const auto argument = [&](int index, int absent) {
    return index < argc ? std::max(std::stoi(argv[index]), 1) : absent;
  };
  if (rlimit files; getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;  // Each worker has a socket.
    setrlimit(RLIMIT_NOFILE, &files);
  }
  const absl::Duration duration = absl::Seconds(argument(3, 60));
  std::cout << dsv::Run(argument(1, 1024), argument(2, 10'000), duration).dump(2) << '\n';
} catch (const std::exception& error) {
  std::cerr << "coordinator_load [WORKERS [JOBS [SECONDS]]]: " << error.what() << '\n';
  return 1;
}
