// Simulates how evenly attention's work is divided between H100s under teacher forcing, and prints
// the table for docs/predictions.md. Each argument is a file of head sparsities, in the format that
// `dsv plan --sparsity` reads:
//
//   build/test-bin/causal_layout_benchmark reference/wan_14b_sparsity.json

#include <cstdio>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>
#include <span>
#include <vector>

#include "attention/layout/policy.h"
#include "common/job/job_spec.h"
#include "planner/sizing/projection.h"

namespace dsv::planner {
namespace {

using Sparsities = std::vector<std::vector<double>>;  // By block, then by head.

constexpr int kGpusPerNode = 8;

struct Clip {
  mask::TokenGrid grid;
  int64_t chunk_frames;
};

// These are 5 s of Wan 2.1 at 480p, and 16 s and 64 s of Wan 2.2 5B at 720p.
constexpr std::array<Clip, 3> kClips = {{{{21, 30, 52}, 3}, {{96, 22, 40}, 8}, {{384, 22, 40}, 8}}};

void PrintRow(const char* name, const Sparsities& sparsities, const Clip& clip, int gpus) {
  const Device& device = Devices().front();
  const mask::Mask video({&clip.grid, 1},
                         {.chunk_frames = {clip.chunk_frames}, .teacher_forcing = true});
  const int heads = static_cast<int>(sparsities.front().size());
  // Whether a head runs dense depends on the clip's length. The length given here is the mean
  // number of keys that a query sees.
  JobSize job = {.model = {.heads = heads, .head_dim = 128},
                 .tokens = video.Pairs() / video.tokens()};
  FillJobDefaults(job.spec);
  layout::HeadLoads loads = {.sparse = true};
  for (const std::vector<double>& block : sparsities) {
    loads.blocks.push_back(HeadsFromSparsities(job, block, device));
  }

  // These memory limits are the same as the ones that DSV's PyTorch library uses.
  const double memory = device.memory_gib * (1 << 30);
  layout::AttentionShape shape = {
      .heads = heads,
      .head_dim = 128,
      .element_bytes = 2,
      .group_size = job.group_size(),
      .groups_by_content = true,
      .selection_channels = kernels::kFeatureRank,
      .kept_row_bytes = gpus > kGpusPerNode ? memory / 16 / sparsities.size() : 0,
      .spare_bytes = memory / 32};
  shape.SetMask(video);
  std::vector<int> nodes(gpus);
  for (int rank = 0; rank < gpus; ++rank) nodes[rank] = rank / kGpusPerNode;
  const auto plan = [&](const layout::Costs& costs, const layout::Links& links) {
    const layout::Policy policy(shape, costs, links, nodes);
    return Propose(policy.Model(loads, std::vector<double>(gpus, 1)), loads.blocks,
                   layout::Layout(sparsities.size(), layout::UlyssesLayout(heads, gpus)));
  };
  layout::Costs costs = device.AttentionCosts(128);
  const layout::Proposal proposal = plan(costs, layout::kGpuLinks);
  costs.sparse_seconds_per_key = 0;
  const layout::ModelCost with_free_cuts(plan(costs, {1e18, 1e18, 0}).after);

  const layout::ModelCost ulysses(proposal.before);
  const layout::ModelCost planned(proposal.after);
  double exposed = 0;
  for (const layout::BlockCost& block : proposal.after) exposed += block.communication_seconds;
  std::printf("| %s | %ld | %d | %.3f | %.3f | %.0f | %.0f | %.0f%% | %.3f |\n", name,
              video.tokens(), gpus, ulysses.imbalance, planned.imbalance, 1e3 * ulysses.seconds,
              1e3 * planned.seconds, 100 * exposed / planned.seconds, with_free_cuts.imbalance);
}

}  // namespace
}  // namespace dsv::planner

int main(int argc, char** argv) {
  using namespace dsv::planner;
  std::puts(
      "| Sparsity file | Tokens | GPUs | Ulysses' imbalance | Planned imbalance | Ulysses, ms "
      "| Planned, ms | Share of planned time waiting for transfers "
      "| Planned imbalance if transfers and splitting heads cost nothing |\n"
      "| --- | --- | --- | --- | --- | --- | --- | --- | --- |");
  for (const std::filesystem::path path : std::span(argv + 1, argc - 1)) {
    const auto sparsities = nlohmann::json::parse(std::ifstream(path)).get<Sparsities>();
    for (const Clip& clip : kClips) {
      for (const int gpus : {8, 32}) PrintRow(path.stem().c_str(), sparsities, clip, gpus);
    }
  }
}
