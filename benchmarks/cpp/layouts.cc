// Times attention's forward and backward passes on real ranks, under four layouts (ways to split
// the work), and prints the planner's predictions beside the times. Start one process per rank:
//
//   srun build/test-bin/layout_benchmark --store "$(hostname)" --sparsity heads.json
//
// Inputs are random, and --sparsity sets the heads' densities. See docs/predictions.md.

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <c10/core/DeviceGuard.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <bit>
#include <chrono>
#include <cstdio>
#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "attention/exchange/link_speeds.h"
#include "attention/execution/executor.h"
#include "attention/layout/search/search.h"
#include "attention/sparsity/measuring/calibration.h"
#include "attention/sparsity/measuring/key_unions.h"
#include "attention/sparsity/settings.h"
#include "worker/engine/rendezvous.h"

namespace dsv::attention {
namespace {

using Json = nlohmann::ordered_json;
using Sparsities = std::vector<std::vector<double>>;  // By block, then by head.

struct Flags {
  trainer::RendezvousOptions rendezvous = {.store_port = 29450, .address = ""};
  int local_rank = 0;
  std::string device = "cuda";
  std::string sparsity;
  int blocks = 4;
  int64_t tokens = 75600;
  int64_t head_dim = 128;
  int steps = 5;
  bool json = false;
};

Sparsities ReadSparsities(const Flags& flags) {
  std::ifstream file(flags.sparsity);
  TORCH_CHECK(file, "cannot read ", flags.sparsity);
  const auto all = Json::parse(file).get<Sparsities>();
  TORCH_CHECK(
      !all.empty() && !all[0].empty() &&
          std::ranges::count(all, all[0].size(), &std::vector<double>::size) == std::ssize(all),
      flags.sparsity, " must list blocks, each with the same number of head sparsities");
  Sparsities spread;
  const size_t count = std::min<size_t>(flags.blocks, all.size());
  for (size_t i = 0; i < count; ++i) spread.push_back(all[(2 * i + 1) * all.size() / (2 * count)]);
  return spread;
}

class Benchmark {
 public:
  Benchmark(const Flags& flags, const ProcessGroup& group, const Sparsities& sparsities)
      : flags_(flags),
        network_(group, flags.rendezvous.device),
        links_(MeasureLinks(network_, group)),
        controller_(
            sparsity::ApplySettings({.blocks = 1,
                                     .heads = std::ssize(sparsities[0]),
                                     .head_dim = flags.head_dim,
                                     .device = device(),
                                     .dtype = device().is_cpu() ? at::kFloat : at::kBFloat16,
                                     .max_tokens = flags.tokens},
                                    {}, /*steps=*/1)),
        runner_(&controller_, device(), kUnlimited),
        plans_(network_, options().tail) {
    if (group.rank() == 0) costs_ = sparsity::CachedCosts(options(), sparsity::CalibrationFolder());
    const at::Tensor fields =
        at::from_blob(&costs_, {sizeof(costs_) / sizeof(double)}, at::kDouble);
    group.Broadcast(fields, 0).Wait();
    runner_.set_timing(false);
    for (const std::vector<double>& block : sparsities) AddBlock(block);
  }

  Json Run() {
    const layout::CostModel model = Model();
    const int heads = static_cast<int>(options().heads);
    Json result = {{"device", sparsity::DeviceName(device())},
                   {"ranks", model.ranks()},
                   {"nodes", model.nodes().nodes()},
                   {"tokens", flags_.tokens},
                   {"blocks", loads_.size()},
                   {"heads", heads},
                   {"intra_node_gbps", links_.intra_node_bytes_per_second * 8e-9},
                   {"inter_node_gbps", links_.inter_node_bytes_per_second * 8e-9},
                   {"latency_seconds", links_.latency_seconds}};
    std::vector<Trial> trials;
    std::vector<std::pair<std::string, size_t>> names;  // Equal layouts share a trial.
    const auto add = [&](const char* name, const auto& layout_of) {
      layout::Layout blocks;
      for (const layout::BlockLoad& block : loads_) blocks.push_back(layout_of(block));
      names.emplace_back(name, std::ranges::find(trials, blocks, &Trial::blocks) - trials.begin());
      if (names.back().second == trials.size()) trials.push_back({std::move(blocks)});
    };
    add("ulysses", [&](const auto&) { return layout::UlyssesLayout(heads, model.ranks()); });
    add("all_gather", [&](const auto&) { return layout::AllGatherLayout(heads, model.ranks()); });
    add("whole_head_hybrid", [&](const auto& of) { return BestWholeHeadHybrid(model, of).items; });
    add("planned", [&](const auto& of) { return BestLayout(model, of).items; });
    Time(trials);
    for (const auto& [name, index] : names) result["layouts"][name] = Compare(model, trials[index]);
    return result;
  }

 private:
  struct Trial {
    layout::Layout blocks;
    std::vector<double> seconds;
    int64_t bytes_between_nodes = 0;
  };

  static constexpr int64_t kUnlimited = std::numeric_limits<int64_t>::max();

  at::Device device() const { return flags_.rendezvous.device; }
  const sparsity::Options& options() const { return controller_.options(); }
  sparsity::TokenGrid grid() const { return {.frames = flags_.tokens}; }
  bool by_content() const { return controller_.grouping() == sparsity::Grouping::kContent; }

  // The memory for rows kept until the backward pass. As in a job, it holds a few heads on each
  // rank, which is less than the all-gather layout needs.
  int64_t KeptRowBytes() const {
    const int64_t heads = 2 * kernels::CeilDiv(options().heads, network_.group().size()) + 2;
    const auto row = flags_.head_dim * static_cast<int64_t>(c10::elementSize(options().dtype));
    return 4 * heads * flags_.tokens * row;
  }

  at::Tensor RandomRows(at::IntArrayRef shape, uint64_t seed) const {
    return at::randn(shape, at::detail::createCPUGenerator(seed), at::kFloat)
        .to(device(), options().dtype);
  }

  void AddBlock(const std::vector<double>& sparsities) {
    const sparsity::KeyGeometry geometry = controller_.Geometry(flags_.tokens);
    const at::Tensor rows = RandomRows({2, 1, 1, flags_.tokens, flags_.head_dim}, 0);
    const sparsity::HeadSet first = {0, {0}};
    const at::Tensor features = controller_.scorer().KeyFeatures(first, rows[1]);
    const int levels = static_cast<int>(std::bit_width<unsigned>(network_.group().size()));
    key_counts_.emplace_back();
    loads_.emplace_back();
    for (const double sparsity : sparsities) {
      const int64_t keys = geometry.KeyCount(1 - sparsity);
      const bool dense = geometry.Density(keys) > costs_.BreakEvenDensity(flags_.tokens);
      key_counts_.back().push_back(dense ? sparsity::kDenseHead : keys);
      loads_.back().push_back({dense ? 1 : geometry.Density(keys), dense});
      if (dense) continue;
      const at::Tensor selection =
          controller_.Select(first, {rows[0]}, features, grid(), {keys}).selection;
      const at::Tensor unions = sparsity::KeyUnionShares(selection, flags_.tokens, levels).cpu();
      network_.group().Broadcast(unions, 0).Wait();
      loads_.back().back().key_unions.assign(unions.const_data_ptr<double>(),
                                             unions.const_data_ptr<double>() + levels);
    }
  }

  layout::CostModel Model() const {
    layout::Topology topology = {.links = links_.Or(layout::kGpuLinks)};
    for (int rank = 0; rank < network_.group().size(); ++rank) {
      topology.ranks.push_back({.node = network_.nodes().NodeOf(rank)});
    }
    return {{{.head_dim = static_cast<int>(flags_.head_dim),
              .element_bytes = static_cast<int>(c10::elementSize(options().dtype)),
              .tokens = flags_.tokens,
              .group_size = static_cast<int>(controller_.group_size()),
              .groups_by_content = by_content(),
              .selection_channels = kernels::kFeatureRank,
              .kept_row_bytes = static_cast<double>(KeptRowBytes())},
             costs_},
            topology};
  }

  // Waits for every rank's device.
  std::chrono::steady_clock::time_point Meet() const {
    const at::Tensor token = at::zeros({1}, at::device(device()));
    network_.group().AllReduce(token).Wait();
    token.cpu();
    return std::chrono::steady_clock::now();
  }

  double StepSeconds(const layout::Layout& blocks, const at::Tensor& rows) {
    const LocalInputs inputs = {rows[0], rows[1], rows[2]};
    const auto start = Meet();
    std::vector<PassRecord> records;
    for (size_t block = 0; block < blocks.size(); ++block) {
      Schedule schedule = MakeSchedule(blocks[block], key_counts_[block],
                                       {.ranks = network_.group().size(),
                                        .video = grid(),
                                        .group_size = controller_.group_size(),
                                        .groups_by_content = by_content()});
      records.push_back(RunForward(network_, runner_, {0, {grid()}, key_counts_[block]},
                                   plans_.For(std::move(schedule), 1), inputs, KeptRowBytes()));
    }
    for (; !records.empty(); records.pop_back()) {
      RunBackward(network_, runner_, records.back(), inputs, rows[3]);
    }
    return std::chrono::duration<double>(Meet() - start).count();
  }

  // The layouts are timed in turn, so that background load affects them all equally.
  void Time(std::vector<Trial>& trials) {
    const ProcessGroup& group = network_.group();
    const int64_t tokens =
        ShardTokens(group.rank(), group.size(), flags_.tokens, controller_.group_size()).size();
    const at::Tensor rows =
        RandomRows({4, 1, tokens, options().heads, flags_.head_dim}, 1 + group.rank());
    for (int step = 0; step <= flags_.steps; ++step) {
      for (Trial& trial : trials) {
        const double seconds = StepSeconds(trial.blocks, rows);
        // The first step makes the plans and opens the connections.
        if (step > 0) trial.seconds.push_back(seconds);
        const at::Tensor crossed = at::tensor({network_.TakeTraffic().bytes_between_nodes});
        group.AllReduce(crossed).Wait();
        trial.bytes_between_nodes = crossed.item<int64_t>();
      }
    }
    for (Trial& trial : trials) std::ranges::sort(trial.seconds);
  }

  Json Compare(const layout::CostModel& model, const Trial& trial) const {
    layout::BlockCost sum;
    for (size_t block = 0; block < loads_.size(); ++block) {
      const layout::BlockCost cost = model.Predict(loads_[block], trial.blocks[block]);
      sum.compute_seconds += cost.compute_seconds;
      sum.communication_seconds += cost.communication_seconds;
      sum.link_seconds += cost.link_seconds;
      sum.bytes_between_nodes += cost.bytes_between_nodes;
    }
    return {{"measured_seconds", trial.seconds[trial.seconds.size() / 2]},
            {"predicted_seconds", sum.seconds()},
            {"predicted_compute_seconds", sum.compute_seconds},
            {"predicted_link_seconds", sum.link_seconds},
            {"counted_bytes_between_nodes", trial.bytes_between_nodes},
            {"predicted_bytes_between_nodes", std::llround(sum.bytes_between_nodes)}};
  }

  const Flags& flags_;
  Network network_;
  layout::Links links_;
  sparsity::Controller controller_;
  TaskRunner runner_;
  ExchangePlans plans_;
  layout::Costs costs_;
  std::vector<std::vector<int64_t>> key_counts_;  // By block.
  std::vector<layout::BlockLoad> loads_;
};

void Print(const Json& result) {
  std::printf("%s: ranks %d, nodes %d, tokens %d, blocks %d of %d heads\n",
              result["device"].get<std::string>().c_str(), result["ranks"].get<int>(),
              result["nodes"].get<int>(), result["tokens"].get<int>(), result["blocks"].get<int>(),
              result["heads"].get<int>());
  std::printf(
      "A rank's links, as measured: --intra-node-gbps %.4g --inter-node-gbps %.4g, %.0f us\n\n",
      result["intra_node_gbps"].get<double>(), result["inter_node_gbps"].get<double>(),
      1e6 * result["latency_seconds"].get<double>());
  std::printf("%-18s %12s %13s %6s %11s %9s %17s %10s\n", "LAYOUT", "MEASURED MS", "PREDICTED MS",
              "ERROR", "COMPUTE MS", "LINKS MS", "MB BETWEEN NODES", "PREDICTED");
  for (const auto& [name, of] : result["layouts"].items()) {
    const double measured = of["measured_seconds"];
    const double predicted = of["predicted_seconds"];
    std::printf("%-18s %12.1f %13.1f %+5.0f%% %11.1f %9.1f %17.1f %10.1f\n", name.c_str(),
                1e3 * measured, 1e3 * predicted, 100 * (predicted / measured - 1),
                1e3 * of["predicted_compute_seconds"].get<double>(),
                1e3 * of["predicted_link_seconds"].get<double>(),
                of["counted_bytes_between_nodes"].get<double>() / 1e6,
                of["predicted_bytes_between_nodes"].get<double>() / 1e6);
  }
}

void Declare(CLI::App& app, Flags& flags) {
  trainer::RendezvousOptions& meeting = flags.rendezvous;
  const bool slurm = std::getenv("RANK") == nullptr;
  app.option_defaults()->always_capture_default();
  app.add_option("--rank", meeting.rank)->envname(slurm ? "SLURM_PROCID" : "RANK");
  app.add_option("--ranks", meeting.ranks)->envname(slurm ? "SLURM_NTASKS" : "WORLD_SIZE");
  app.add_option("--local-rank", flags.local_rank, "Which GPU to use")
      ->envname(slurm ? "SLURM_LOCALID" : "LOCAL_RANK");
  app.add_option("--store", meeting.store_host, "Rank 0's host")->envname("MASTER_ADDR");
  app.add_option("--port", meeting.store_port, "A free port there")->check(CLI::Range(1, 65535));
  app.add_option("--address", meeting.address, "This rank's; default: that of its host name");
  app.add_option("--device", flags.device)->check(CLI::IsMember({"cuda", "cpu"}));
  app.add_option("--sparsity", flags.sparsity, "As for `dsv plan`")->required();
  app.add_option("--blocks", flags.blocks, "How many of its blocks to run")
      ->check(CLI::Range(1, 1024));
  app.add_option("--tokens", flags.tokens)->check(CLI::Range(256, 1 << 24));
  app.add_option("--head-dim", flags.head_dim)->check(CLI::Range(16, 256));
  app.add_option("--steps", flags.steps, "Timed, for each layout")->check(CLI::Range(1, 1000));
  app.add_flag("--json", flags.json);
}

}  // namespace
}  // namespace dsv::attention

int main(int argc, char** argv) {
  dsv::attention::Flags flags;
  CLI::App app("Times attention's layouts on a cluster, beside the planner's predictions");
  dsv::attention::Declare(app, flags);
  CLI11_PARSE(app, argc, argv);
  try {
    const dsv::attention::Sparsities sparsities = dsv::attention::ReadSparsities(flags);
    dsv::trainer::RendezvousOptions& meeting = flags.rendezvous;
    if (meeting.address.empty()) meeting.address = dsv::attention::HostName();
    if (flags.device == "cuda") {
      TORCH_CHECK(at::hasCUDA(), "there is no GPU; give --device cpu");
      meeting.device = at::Device(at::kCUDA, flags.local_rank % at::getNumGPUs());
    }
    const c10::DeviceGuard guard(meeting.device);
    const at::NoGradGuard no_gradients;
    const dsv::trainer::Rendezvous ranks(meeting);
    const dsv::attention::Json result =
        dsv::attention::Benchmark(flags, ranks.all(), sparsities).Run();
    if (meeting.rank == 0 && flags.json) std::cout << result.dump(2) << '\n';
    if (meeting.rank == 0 && !flags.json) dsv::attention::Print(result);
    ranks.all().Barrier();
  } catch (const c10::Error& error) {
    std::cerr << "error: " << error.what_without_backtrace() << '\n';
    return 1;
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
  }
}
