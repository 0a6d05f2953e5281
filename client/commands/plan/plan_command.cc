// `dsv plan` predicts layouts, memory and step time for a simulated cluster.

#include <filesystem>
#include <iostream>
#include <numeric>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "client/commands/command.h"
#include "client/commands/plan/plan_report.h"
#include "common/data/json_fields.h"
#include "common/job/job_spec.h"
#include "common/system/status_macros.h"
#include "models/model_use.h"
#include "planner/sizing/job_fit.h"
#include "planner/sizing/projection.h"

namespace dsv::client {
namespace {

// Each head's sparsity, indexed by block and then by head.
using Sparsities = std::vector<std::vector<double>>;

constexpr double kBytesPerGigabit = 1e9 / 8;

absl::Status CheckOption(const char* name, double value, double min, double max) {
  if (value >= min && value <= max) return absl::OkStatus();
  return Invalid(absl::StrFormat("%s is %.15g; allowed: %.15g to %.15g", name, value, min, max));
}

absl::StatusOr<Sparsities> ReadSparsities(const std::string& file) {
  try {
    const nlohmann::json document = ReadJsonFile(file);
    // `dsv sparsity JOB --json` prints an object, which gives each head's measured density.
    const bool of_job = document.is_object() && document.contains("snapshot");
    const JsonField root =
        of_job ? JsonField(document)["snapshot"]["blocks"] : JsonField(document, "blocks");
    Sparsities blocks;
    for (const JsonField& block : root.Elements()) {
      std::vector<double>& heads = blocks.emplace_back();
      for (const JsonField& head : (of_job ? block["heads"] : block).Elements()) {
        heads.push_back(of_job ? 1 - head["density"].Number() : head.Number());
        if (heads.back() < 0 || heads.back() > 1) head.Refuse("a sparsity from 0 to 1");
      }
      if (heads.empty()) block.Refuse("a list of at least one head");
      if (heads.size() != blocks[0].size()) {
        block.Refuse(absl::StrCat("a list of ", blocks[0].size(), " heads, as in the first block"));
      }
    }
    if (blocks.empty()) root.Refuse("a list of at least one block");
    return blocks;
  } catch (const JsonError& error) {
    return Invalid("--sparsity ", file, ": ", error.what(),
                   ". The file is a list of blocks, each a list of head sparsities, such as "
                   "[[0.9, 0.95], [0.8, 0.99]], or the output of `dsv sparsity JOB --json`");
  }
}

// If no model is named, the file gives the numbers of blocks and heads, and the other sizes follow
// Wan's proportions.
void SizeModelFromFile(const Sparsities& blocks, v1::ModelSpec& model) {
  if (model.has_preset() || !model.pretrained().empty()) return;
  if (!model.has_blocks()) model.set_blocks(static_cast<int>(blocks.size()));
  if (!model.has_heads()) model.set_heads(static_cast<int>(blocks[0].size()));
  if (!model.has_head_dim()) model.set_head_dim(128);
  if (!model.has_ffn_dim()) model.set_ffn_dim(6 * model.heads() * model.head_dim());
}

absl::StatusOr<Sparsities> ForEveryBlock(Sparsities blocks, const planner::JobSize& job) {
  const ModelShape& model = job.model;
  if (blocks.empty()) blocks.emplace_back(model.heads, 1 - job.density());
  if (std::ssize(blocks[0]) != model.heads ||
      (blocks.size() != 1 && std::ssize(blocks) != model.blocks)) {
    return Invalid("--sparsity has ", blocks.size(), " blocks of ", blocks[0].size(),
                   " heads; allowed for this model: ", model.blocks, " blocks, or 1, of ",
                   model.heads);
  }
  return blocks.size() == 1 ? Sparsities(model.blocks, blocks[0]) : blocks;
}

double MeanDensity(const Sparsities& blocks) {
  double sum = 0;
  for (const std::vector<double>& block : blocks) sum += std::reduce(block.begin(), block.end());
  return 1 - sum / blocks.size() / blocks.front().size();
}

absl::StatusOr<planner::Device> FindDevice(const std::string& name) {
  std::vector<std::string> names;
  for (const planner::Device& device : planner::Devices()) {
    names.emplace_back(device.name);
    if (absl::EqualsIgnoreCase(names.back(), name)) return device;
  }
  return Invalid("--gpu-type is '", name, "'; allowed: ", absl::StrJoin(names, ", "));
}

struct {
  std::string sparsity_file;
  std::string model;
  std::optional<int64_t> tokens;
  std::optional<int64_t> gpus;
  std::optional<int64_t> batch_size;
  int64_t gpus_per_node = 8;
  double intra_node_gbps = layout::kGpuLinks.intra_node_bytes_per_second / kBytesPerGigabit;
  double inter_node_gbps = layout::kGpuLinks.inter_node_bytes_per_second / kBytesPerGigabit;
  std::optional<double> memory_gib;
  std::optional<double> density;
  std::string gpu_type{planner::Devices().front().name};
  std::vector<std::string> assignments;
  bool json = false;
} flags;

absl::Status CheckOptions() {
  DSV_RETURN_IF_ERROR(CheckOption("--tokens", flags.tokens.value_or(0), 1, 1e9));
  DSV_RETURN_IF_ERROR(CheckOption("--gpus", flags.gpus.value_or(0), 1, 16384));
  DSV_RETURN_IF_ERROR(CheckOption("--batch-size", flags.batch_size.value_or(1), 1, 65536));
  DSV_RETURN_IF_ERROR(CheckOption("--gpus-per-node", flags.gpus_per_node, 1, 16384));
  DSV_RETURN_IF_ERROR(CheckOption("--intra-node-gbps", flags.intra_node_gbps, 1e-3, 1e9));
  DSV_RETURN_IF_ERROR(CheckOption("--inter-node-gbps", flags.inter_node_gbps, 1e-3, 1e9));
  DSV_RETURN_IF_ERROR(CheckOption("--density", flags.density.value_or(1), 1e-4, 1));
  if (flags.density && !flags.sparsity_file.empty()) {
    return Invalid("--density and --sparsity are both given; allowed: one");
  }
  return CheckOption("--memory-gib", flags.memory_gib.value_or(1), 1e-3, 1e9);
}

absl::StatusOr<planner::JobSize> DescribeJob(const Sparsities& sparsities) {
  const std::filesystem::path here = std::filesystem::current_path();
  v1::JobSpec spec;
  if (!flags.model.empty())
    DSV_RETURN_IF_ERROR(SetJobKey("model.preset=" + flags.model, here, spec));
  for (const std::string& assignment : flags.assignments) {
    DSV_RETURN_IF_ERROR(SetJobKey(assignment, here, spec));
  }
  if (!sparsities.empty()) {
    SizeModelFromFile(sparsities, *spec.mutable_model());
  } else if (!spec.model().has_preset() && spec.model().pretrained().empty()) {
    return Invalid("give --model, --sparsity or both");
  }
  spec.set_data(here);  // A valid job must name its data, but planning never reads it.
  spec.mutable_scheduling()->set_device(v1::DEVICE_KIND_GPU);
  spec.mutable_parallel()->set_ranks(static_cast<int>(*flags.gpus));
  if (flags.batch_size)
    spec.mutable_training()->set_batch_size(static_cast<int>(*flags.batch_size));
  if (!spec.training().has_batch_size() && spec.parallel().has_data_parallel()) {
    spec.mutable_training()->set_batch_size(spec.parallel().data_parallel());
  }
  // A job's LoRA needs pretrained weights, but a plan needs only the model's sizes.
  const bool stands_in = spec.lora().rank() > 0 && spec.model().pretrained().empty();
  if (stands_in) spec.mutable_model()->set_pretrained(here);
  DSV_ASSIGN_OR_RETURN(spec, CompleteJobSpec(std::move(spec)));
  if (stands_in) spec.mutable_model()->clear_pretrained();
  DSV_ASSIGN_OR_RETURN(const v1::ModelSpec model,
                       ResolveModel(spec.model(), /*on_gpu=*/true, DataSpace::kLatent));
  *spec.mutable_model() = model;
  DSV_RETURN_IF_ERROR(CheckJobForModel(spec, NominalShape(model)));
  return planner::JobSize{.spec = spec, .model = NominalShape(model), .tokens = *flags.tokens};
}

absl::Status Plan() {
  DSV_RETURN_IF_ERROR(CheckOptions());
  Sparsities sparsities;
  if (!flags.sparsity_file.empty()) {
    DSV_ASSIGN_OR_RETURN(sparsities, ReadSparsities(flags.sparsity_file));
  }
  PlanReport report;
  DSV_ASSIGN_OR_RETURN(report.job, DescribeJob(sparsities));
  if (!sparsities.empty()) {
    report.density_source = "--sparsity";
  } else if (flags.density) {
    report.density_source = "--density";
    report.job.spec.mutable_sparsity()->set_density(*flags.density);
  } else if (report.job.spec.sparsity().has_density()) {
    report.density_source = "sparsity.density";
  }
  report.density = sparsities.empty() ? report.job.density() : MeanDensity(sparsities);
  DSV_ASSIGN_OR_RETURN(const planner::Device device, FindDevice(flags.gpu_type));
  DSV_ASSIGN_OR_RETURN(sparsities, ForEveryBlock(std::move(sparsities), report.job));
  report.cluster = {
      .gpus_per_node = static_cast<int>(flags.gpus_per_node),
      .links = {flags.intra_node_gbps * kBytesPerGigabit, flags.inter_node_gbps * kBytesPerGigabit,
                layout::kGpuLinks.latency_seconds},
      .memory_bytes = flags.memory_gib.value_or(device.memory_gib) * planner::kGiB,
      .device = device};
  if (planner::MeshIsAutomatic(report.job.spec)) {
    report.meshes = planner::CompareMeshes(report.job, report.cluster);
    if (!report.meshes.front().fits) report.meshes.clear();
  }
  if (!report.meshes.empty()) {
    planner::AdoptMesh(report.meshes.front(), report.job.spec);
  }
  for (const std::vector<double>& block : sparsities) {
    report.heads.push_back(planner::HeadsFromSparsities(report.job, block, device));
  }
  report.projection = planner::Project(report.job, report.heads, report.cluster);
  report.fit = planner::CheckJobFits(report.job, report.cluster.memory_bytes);
  std::cout << (flags.json ? PlanAsJson(report) : PlanAsText(report)) << std::flush;
  return std::cout ? absl::OkStatus() : absl::AbortedError("cannot write the plan to stdout");
}

}  // namespace

Command PlanCommand() {
  return {.name = "plan",
          .summary = "Recommend how to split a job over GPUs, and predict memory and step time",
          .parameters =
              {{"--sparsity", &flags.sparsity_file, "FILE",
                "JSON: a list of blocks, each a list of head sparsities; or the output of `dsv "
                "sparsity JOB --json`"},
               {"--density", &flags.density, "X",
                "The share of the keys that every head attends to, as measured on your model"},
               {"--model", &flags.model, "PRESET",
                "The model (default: sized from the --sparsity file)"},
               {"--tokens", &flags.tokens, "N", "Tokens in a clip", /*required=*/true},
               {"--gpus", &flags.gpus, "N", "GPUs in all", /*required=*/true},
               {"--batch-size", &flags.batch_size, "N",
                "Clips in a step (default: one for each data-parallel group)"},
               {"--gpu-type", &flags.gpu_type, "NAME", "H100 or H200"},
               {"--gpus-per-node", &flags.gpus_per_node, "N", "GPUs that share fast links"},
               {"--intra-node-gbps", &flags.intra_node_gbps, "X",
                "Each GPU's bandwidth within its node, in Gbit/s"},
               {"--inter-node-gbps", &flags.inter_node_gbps, "X",
                "Each GPU's bandwidth to other nodes, in Gbit/s"},
               {"--memory-gib", &flags.memory_gib, "X",
                "Each GPU's memory in GiB (default: that of --gpu-type)"},
               {"--set", &flags.assignments, "KEY=VALUE",
                "Set a job key, such as parallel.data_parallel"},
               {"--json", &flags.json, "", "Print JSON, including each rank's heads and queries"}},
          .examples = {"dsv plan --sparsity heads.json --tokens 131072 --gpus 8",
                       "dsv plan --model wan-14b --tokens 75600 --gpus 32 --batch-size 8"},
          .run = Plan};
}

}  // namespace dsv::client
