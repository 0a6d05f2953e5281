#include "attention/exchange/link_speeds.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <vector>

#include "attention/sparsity/device.h"

namespace dsv::attention {
namespace {

constexpr int64_t kFirstBytes = 1 << 16;
// A timed exchange should last at least this long. A shorter one would be distorted by TCP's slow
// start, or by the initial burst that a rate limiter allows.
constexpr double kLeastSeconds = 0.6;
constexpr int kRepeats = 3;

// Returns the largest exchange to time. Fast links reach full speed well before kLeastSeconds.
int64_t MostBytes(at::Device device) { return device.is_cpu() ? 8 << 20 : 128 << 20; }

std::vector<int64_t> EqualParts(int ranks, std::span<const int> peers, int64_t bytes) {
  std::vector<int64_t> counts(ranks);
  for (const int peer : peers) counts[peer] = bytes;
  return counts;
}

// Times one exchange of `bytes` with each peer. All ranks start it together.
double ExchangeSeconds(const ProcessGroup& group, at::Device device, std::span<const int> receivers,
                       std::span<const int> senders, int64_t bytes) {
  const at::TensorOptions options = at::device(device).dtype(at::kByte);
  const at::Tensor sent = at::zeros({bytes * std::ssize(receivers)}, options);
  const at::Tensor received = at::zeros({bytes * std::ssize(senders)}, options);
  group.AllReduce(at::zeros({1}, at::device(device))).Wait();
  sparsity::Stopwatch stopwatch(device);
  stopwatch.Time([&] {
    group
        .AllToAll(received, sent, EqualParts(group.size(), senders, bytes),
                  EqualParts(group.size(), receivers, bytes))
        .Wait();
    return 0;
  });
  return stopwatch.Seconds();
}

struct Timing {
  double bytes_per_second = 0;
  // The bytes of this rank's exchange, divided by the slowest rank's time.
  double slowest_bytes_per_second = 0;
};

Timing Measure(const ProcessGroup& group, at::Device device, std::span<const int> receivers,
               std::span<const int> senders) {
  const auto peers = static_cast<double>(std::max(receivers.size(), senders.size()));
  const auto most_peers = GatherOnHost(group, device, at::tensor(peers)).max().item<double>();
  if (most_peers == 0) return {};
  const auto most_bytes = static_cast<int64_t>(MostBytes(device) / most_peers);
  int64_t bytes = std::min(kFirstBytes, most_bytes);
  double own = 0;
  const auto slowest = [&] {
    own = ExchangeSeconds(group, device, receivers, senders, bytes);
    return GatherOnHost(group, device, at::tensor(own)).max().item<double>();
  };
  slowest();  // The first exchange opens the connections, so its time is discarded.
  while (bytes < most_bytes) {
    const double seconds = slowest();
    if (seconds >= kLeastSeconds) break;
    const double growth = std::clamp(1.25 * kLeastSeconds / seconds, 1.5, 16.0);
    bytes = std::min(static_cast<int64_t>(growth * bytes), most_bytes);
  }
  // The shortest time is used, because other work on a rank can only make a link look slower.
  Timing best;
  for (int repeat = 0; repeat < kRepeats; ++repeat) {
    const double seconds = slowest();
    best.bytes_per_second = std::max(best.bytes_per_second, peers * bytes / own);
    best.slowest_bytes_per_second =
        std::max(best.slowest_bytes_per_second, peers * bytes / seconds);
  }
  return best;
}

}  // namespace

double MeasureSpeed(const ProcessGroup& group, at::Device device, std::span<const int> receivers,
                    std::span<const int> senders) {
  return Measure(group, device, receivers, senders).bytes_per_second;
}

layout::Links MeasureLinks(const Network& network, const ProcessGroup& all) {
  const ProcessGroup& group = network.group();
  const layout::NodeMap& nodes = network.nodes();
  const at::Device device = network.device();
  const int rank = group.rank();
  const int node = nodes.NodeOf(rank);
  std::vector<int> neighbours = nodes.Members(node);
  std::erase(neighbours, rank);
  // Each rank sends to one rank on each of the next few nodes. Each receiver is the rank that would
  // get the sender's queries, keys and values in training (see NodeMap::Relay).
  constexpr int kMostPeerNodes = 4;
  std::vector<int> receivers;
  std::vector<int> senders;
  for (int distance = 1; distance <= std::min(kMostPeerNodes, nodes.nodes() - 1); ++distance) {
    for (int source = 0; source < group.size(); ++source) {
      const int next = (nodes.NodeOf(source) + distance) % nodes.nodes();
      const int peer = nodes.relays() ? nodes.Relay(source, next) : nodes.Members(next).front();
      if (source == rank) receivers.push_back(peer);
      if (peer == rank) senders.push_back(source);
    }
  }

  all.SumOnHost(at::zeros({1}), device);  // This is a barrier for all context-parallel groups.
  const double across = Measure(group, device, receivers, senders).slowest_bytes_per_second;
  const double inside = Measure(group, device, neighbours, neighbours).slowest_bytes_per_second;
  constexpr int kLatencyRepeats = 9;
  std::vector<double> latencies(kLatencyRepeats);
  for (double& seconds : latencies) {
    seconds = nodes.nodes() > 1 ? ExchangeSeconds(group, device, receivers, senders, 1)
                                : ExchangeSeconds(group, device, neighbours, neighbours, 1);
  }

  const at::Tensor found =
      GatherOnHost(all, device, at::tensor({inside, across, std::ranges::min(latencies)}));
  // Take the minimum over the ranks. For speeds, the slowest link delays every rank. For latency, a
  // longer time only means that a rank started early and also timed its wait for the others.
  const auto least = [&](int64_t column) {
    const at::Tensor figures = found.select(1, column);
    const at::Tensor measured = figures.masked_select(figures > 0);
    return measured.numel() == 0 ? 0 : measured.min().item<double>();
  };
  return {least(0), least(1), least(2)};
}

}  // namespace dsv::attention
