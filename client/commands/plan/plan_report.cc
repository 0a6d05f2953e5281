#include "client/commands/plan/plan_report.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <numeric>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace dsv::client {
namespace {

using Json = nlohmann::ordered_json;

// Larger groups get only a summary. --json still lists their work items.
constexpr int kMostRanksListed = 16;
constexpr size_t kMostMeshesListed = 8;

struct Strategy {
  const char* key;
  const char* title;
  const planner::StepProjection& step;
};

std::array<Strategy, 4> Strategies(const planner::Projection& projection) {
  return {{{"dense", "dense attention", projection.dense},
           {"ulysses", "even Ulysses", projection.ulysses},
           {"whole_head_hybrid", "whole-head hybrid", projection.whole_head_hybrid},
           {"planned", "planned", projection.planned}}};
}

// Lists each rank's heads, as in "0 3:25%* | 1 2 | 3:75%". A percentage is the rank's share of a
// split head, and * means that the rank fetches only the selected keys.
std::string HeadsByRank(const layout::BlockLayout& items, int ranks) {
  std::vector<std::string> heads(ranks);
  for (const layout::WorkItem& item : items) {
    std::string& text = heads[item.rank];
    absl::StrAppendFormat(&text, "%s%d", text.empty() ? "" : " ", item.head);
    const double share = item.end - item.begin;
    if (share < 1) absl::StrAppendFormat(&text, ":%.2g%%", std::min(99.0, 100 * share));
    if (item.selective) text += '*';
  }
  std::ranges::replace(heads, std::string(), std::string("-"));
  return absl::StrJoin(heads, " | ");
}

v1::ParallelSpec MeshOf(const PlanReport& report) {
  const MeshShape mesh = report.job.mesh();
  v1::ParallelSpec parallel = report.job.spec.parallel();
  parallel.set_data_parallel(mesh.data_parallel);
  parallel.set_tensor_parallel(mesh.tensor_parallel);
  parallel.set_weight_shards(planner::ChooseWeightShards(report.job, report.cluster.memory_bytes,
                                                         report.cluster.gpus_per_node));
  return parallel;
}

// Every prediction depends on the density, so this states where the density came from.
void AppendDensity(const PlanReport& report, std::string& text) {
  if (report.job.spec.attention() == v1::ATTENTION_DENSE) return;
  if (!report.density_source.empty()) {
    absl::StrAppendFormat(&text, "Mean density: %.3g, from %s\n", report.density,
                          report.density_source);
    return;
  }
  absl::StrAppendFormat(
      &text,
      "Mean density: %.3g, ASSUMED. A run finds its density from your model and clips, so\n"
      "sparsity.tolerance and other accuracy targets do not change this plan, and the real "
      "speed-up\n"
      "may be much smaller. Measure the density with `dsv trial`, and pass it as --density.\n",
      report.density);
}

void AppendMeshes(const PlanReport& report, std::string& text) {
  const v1::ParallelSpec mesh = MeshOf(report);
  absl::StrAppendFormat(&text,
                        "\n%s for a batch of %d: parallel: {ranks: %d, data_parallel: %d, "
                        "tensor_parallel: %d, weight_shards: %d}\n",
                        report.meshes.empty() ? "Mesh" : "Recommended",
                        report.job.spec.training().batch_size(), mesh.ranks(), mesh.data_parallel(),
                        mesh.tensor_parallel(), mesh.weight_shards());
  if (report.meshes.size() < 2) return;
  absl::StrAppendFormat(
      &text, "\nDATA  CONTEXT  TENSOR  WEIGHT SHARDS  LEAST GiB  STEP MS AT DENSITY %g\n",
      report.job.density());
  for (size_t i = 0; i < std::min(report.meshes.size(), kMostMeshesListed); ++i) {
    const planner::MeshOption& option = report.meshes[i];
    const MeshShape shape(option.parallel);
    absl::StrAppendFormat(&text, "%4d %8d %7d %14d %10.1f %8.1f%s\n", shape.data_parallel,
                          shape.context_ranks(), shape.tensor_parallel, shape.weight_shards,
                          option.memory_bytes / planner::kGiB, option.step_seconds * 1e3,
                          option.fits ? "" : "  does not fit");
  }
}

Json MeshAsJson(const v1::ParallelSpec& parallel) {
  const MeshShape shape(parallel);
  return {{"data_parallel", shape.data_parallel},
          {"context_parallel", shape.context_ranks()},
          {"tensor_parallel", shape.tensor_parallel},
          {"weight_shards", shape.weight_shards}};
}

void AppendBlocks(const PlanReport& report, std::string& text) {
  const std::vector<layout::BlockPlan>& blocks = report.projection.blocks;
  const int ranks = report.job.group_ranks();
  text += "\nBLOCK     COMPUTE MS  LINKS MS  IMBALANCE  LAYOUT\n";
  for (size_t first = 0, last = 0; first < blocks.size(); first = ++last) {
    const layout::BlockPlan& block = blocks[first];
    while (last + 1 < blocks.size() && blocks[last + 1].items == block.items &&
           blocks[last + 1].cost.rank_seconds == block.cost.rank_seconds) {
      ++last;
    }
    const std::string name =
        last == first ? std::to_string(first) : absl::StrFormat("%d-%d", first, last);
    absl::StrAppendFormat(&text, "%-8s %11.2f %9.2f %10.3f  %s\n", name,
                          block.cost.compute_seconds * 1e3, block.cost.communication_seconds * 1e3,
                          block.cost.imbalance(), block.description);
    if (ranks <= kMostRanksListed) {
      absl::StrAppendFormat(&text, "%9s heads by rank: %s\n", "", HeadsByRank(block.items, ranks));
    }
  }
}

void AppendRanks(const PlanReport& report, std::string& text) {
  const auto& seconds = report.projection.planned.attention.rank_seconds();
  const std::vector<double>& bytes = report.projection.rank_memory_bytes;
  const auto row = [&](const std::string& name, double rank_seconds, double rank_bytes) {
    absl::StrAppendFormat(&text, "%-8s %13.1f %11.1f\n", name, rank_seconds * 1e3,
                          rank_bytes / planner::kGiB);
  };
  text += "\nRANK      ATTENTION MS  MEMORY GiB\n";
  if (seconds.size() <= kMostRanksListed) {
    for (int rank = 0; rank < seconds.size(); ++rank) {
      row(std::to_string(rank), seconds[rank], bytes[rank]);
    }
    return;
  }
  const auto mean = [](const auto& values) {
    return std::accumulate(values.begin(), values.end(), 0.0) / values.size();
  };
  row("least", std::ranges::min(seconds), std::ranges::min(bytes));
  row("mean", mean(seconds), mean(bytes));
  row("most", std::ranges::max(seconds), std::ranges::max(bytes));
}

void AppendComparison(const planner::Projection& projection, std::string& text) {
  absl::StrAppendFormat(&text, "\n%-18s %9s %13s %9s %10s %11s\n", "", "IMBALANCE", "ATTENTION MS",
                        "LINKS MS", "STEP MS", "OVER DENSE");
  for (const auto& [key, title, step] : Strategies(projection)) {
    absl::StrAppendFormat(&text, "%-18s %9.3f %13.1f %9.1f %10.1f %10.2fx\n", title,
                          step.attention.imbalance(), step.attention.attention_seconds() * 1e3,
                          step.communication_seconds * 1e3, step.step_seconds * 1e3,
                          projection.dense.step_seconds / step.step_seconds);
  }
}

Json BlockAsJson(const layout::BlockLoad& heads, const layout::BlockPlan& block) {
  Json json = {{"layout", block.description},
               {"imbalance", block.cost.imbalance()},
               {"compute_seconds", block.cost.compute_seconds},
               {"communication_seconds", block.cost.communication_seconds},
               {"link_seconds", block.cost.link_seconds},
               {"bytes_sent", static_cast<int64_t>(block.cost.bytes_sent)},
               {"bytes_between_nodes", static_cast<int64_t>(block.cost.bytes_between_nodes)},
               {"keeps_rows", block.cost.kept_row_bytes > 0},
               {"rank_seconds", block.cost.rank_seconds}};
  for (const layout::HeadLoad& head : heads) {
    json["heads"].push_back({{"density", head.density}, {"dense", head.dense}});
  }
  for (const layout::WorkItem& item : block.items) {
    json["items"].push_back({{"head", item.head},
                             {"query_begin", item.begin},
                             {"query_end", item.end},
                             {"rank", item.rank},
                             {"key_transfer", item.selective ? "selected" : "all"}});
  }
  return json;
}

}  // namespace

std::string PlanAsText(const PlanReport& report) {
  const planner::JobSize& job = report.job;
  std::string text = absl::StrFormat(
      "Simulated for %ss: GPUs %d (%d a node, %d a clip), tokens %d, blocks %d, heads %d of %d, "
      "parameters %.2fB\n",
      std::string(report.cluster.device.name), job.spec.parallel().ranks(),
      report.cluster.gpus_per_node, job.group_ranks(), job.tokens, job.model.blocks,
      job.model.heads, job.model.head_dim, CountParameters(job.model) / 1e9);
  AppendDensity(report, text);
  AppendMeshes(report, text);
  AppendBlocks(report, text);
  AppendRanks(report, text);
  AppendComparison(report.projection, text);
  if (!report.fit.ok()) absl::StrAppendFormat(&text, "\nDoes not fit: %s\n", report.fit.message());
  return text;
}

std::string PlanAsJson(const PlanReport& report) {
  const planner::JobSize& job = report.job;
  const planner::Projection& projection = report.projection;
  const bool dense = job.spec.attention() == v1::ATTENTION_DENSE;
  Json json = {
      {"simulated", true},
      {"tokens", job.tokens},
      {"gpus", job.spec.parallel().ranks()},
      {"gpu_type", report.cluster.device.name},
      {"density", dense ? 1 : report.density},
      {"density_assumed", !dense && report.density_source.empty()},
      {"group_size", job.group_size()},
      {"model",
       {{"blocks", job.model.blocks},
        {"heads", job.model.heads},
        {"head_dim", job.model.head_dim},
        {"ffn_dim", job.model.ffn_dim},
        {"parameters", CountParameters(job.model)}}},
      {"imbalance", projection.planned.attention.imbalance()},
      {"step_seconds", projection.planned.step_seconds},
      {"memory_bytes", static_cast<int64_t>(std::ranges::max(projection.rank_memory_bytes))},
      {"fits", report.fit.ok()}};
  if (!report.fit.ok()) json["advice"] = std::string(report.fit.message());
  for (const auto& [key, title, step] : Strategies(projection)) {
    json["comparison"][key] = {
        {"imbalance", step.attention.imbalance()},
        {"attention_seconds", step.attention.attention_seconds()},
        {"communication_seconds", step.communication_seconds},
        {"attention_link_seconds", step.attention_link_seconds},
        {"hidden_link_seconds", step.hidden_link_seconds},
        {"bytes_between_nodes", static_cast<int64_t>(step.bytes_between_nodes)},
        {"step_seconds", step.step_seconds}};
  }
  json["mesh"] = MeshAsJson(MeshOf(report));
  for (const planner::MeshOption& option : report.meshes) {
    Json& added = json["meshes"].emplace_back(MeshAsJson(option.parallel));
    added.update({{"step_seconds", option.step_seconds},
                  {"memory_bytes", static_cast<int64_t>(option.memory_bytes)},
                  {"fits", option.fits}});
  }
  for (int rank = 0; rank < job.group_ranks(); ++rank) {
    json["ranks"].push_back(
        {{"attention_seconds", projection.planned.attention.rank_seconds(rank)},
         {"memory_bytes", static_cast<int64_t>(projection.rank_memory_bytes[rank])}});
  }
  for (size_t block = 0; block < projection.blocks.size(); ++block) {
    json["blocks"].push_back(BlockAsJson(report.heads[block], projection.blocks[block]));
  }
  return json.dump(2) + "\n";
}

}  // namespace dsv::client
