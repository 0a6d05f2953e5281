#include "worker/train/link_test.h"

#include <ATen/ATen.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "attention/exchange/link_speeds.h"
#include "worker/io/errors.h"

namespace dsv::trainer {
namespace {

// Pairs every rank with every other rank once over the rounds. With an odd number of ranks, one
// rank sits out each round and is returned as its own peer.
int PeerInRound(int rank, int ranks, int round) {
  const int circle = ranks - 1 + ranks % 2;
  if (rank == circle) return round;
  const int peer = (2 * round - rank + circle) % circle;
  return peer == rank && circle < ranks ? circle : peer;
}

// Returns a [ranks, ranks] matrix of link speeds, each for the slower of the two directions.
at::Tensor MeasurePairs(const Mesh& mesh, Channel& channel) {
  const int rank = mesh.job.rank();
  const int ranks = mesh.job.size();
  const at::Tensor speeds = at::zeros({ranks, ranks}, at::kDouble);
  for (int round = 0; round < ranks - 1 + ranks % 2; ++round) {
    channel.SendProgress(v1::ACTIVITY_LOADING);
    std::vector<int> peers = {PeerInRound(rank, ranks, round)};
    std::erase(peers, rank);
    const double speed = attention::MeasureSpeed(mesh.job, mesh.device, peers, peers);
    for (const int peer : peers) speeds[rank][peer].fill_(speed);
  }
  mesh.job.AllReduce(speeds).Wait();
  return at::minimum(speeds, speeds.t());
}

v1::RankNetwork NetworkInLog(const std::filesystem::path& log) {
  constexpr std::string_view kChosen = "Using network ";
  v1::RankNetwork network;
  std::ifstream file(log);
  for (std::string line; std::getline(file, line);) {
    if (const size_t at = line.find(kChosen); at != std::string::npos) {
      network.set_name(line.substr(at + kChosen.size()));
    }
    if (line.find("/GDRDMA") != std::string::npos) network.set_gpu_direct(true);
  }
  return network;
}

}  // namespace

LinkTest::LinkTest() {
  std::string name = std::filesystem::temp_directory_path() / "dsv-nccl-XXXXXX";
  const int descriptor = mkstemp(name.data());
  if (descriptor < 0) throw JobError(absl::StrCat("cannot make ", name, " for NCCL's log"));
  close(descriptor);
  log_ = name;
  setenv("NCCL_DEBUG", "INFO", 1);
  setenv("NCCL_DEBUG_SUBSYS", "INIT,NET", 1);
  setenv("NCCL_DEBUG_FILE", log_.c_str(), 1);
}

LinkTest::~LinkTest() {
  std::error_code ignored;
  std::filesystem::remove(log_, ignored);
}

void LinkTest::Run(const v1::RankAssignment& assignment, const Mesh& mesh, Channel& channel) const {
  const at::Tensor speeds = MeasurePairs(mesh, channel);
  v1::RankNetwork own = NetworkInLog(log_);
  if (mesh.device.is_cpu()) own.set_name("Gloo");

  v1::TrainerEvent event;
  *event.mutable_started()->mutable_model() = assignment.spec().model();
  v1::LinkTest& found = *event.mutable_started()->mutable_link_test();
  for (int rank = 0; rank < mesh.job.size(); ++rank) {
    found.add_networks()->ParseFromString(mesh.job.BroadcastBytes(own.SerializeAsString(), rank));
    for (int peer = 0; peer < rank; ++peer) {
      found.add_bytes_per_second(speeds.accessor<double, 2>()[rank][peer]);
    }
  }
  if (mesh.job.rank() == 0) channel.Send(event);
}

}  // namespace dsv::trainer
