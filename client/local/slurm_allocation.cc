#include "client/local/slurm_allocation.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <sstream>

#include "client/local/hardware.h"
#include "common/system/install_paths.h"
#include "common/system/status_macros.h"

namespace dsv::client {
namespace {

// Each task prints its node's index, the node's GPU count from Slurm, and the count a worker sees.
constexpr char kProbe[] =
    R"sh(found=$("$0" --list-gpus) || exit
echo "$SLURM_NODEID ${SLURM_GPUS_ON_NODE:-0} $(echo "$found" | grep -o '"uuid"' | wc -l)")sh";

// srun reads these variables as options. They describe the job's tasks, so they would be wrong for
// a job step that runs one worker on one node.
constexpr const char* kRequestVariables[] = {"SLURM_GPUS",
                                             "SLURM_GPUS_PER_NODE",
                                             "SLURM_GPUS_PER_SOCKET",
                                             "SLURM_GPUS_PER_TASK",
                                             "SLURM_GPU_BIND",
                                             "SLURM_TRES_PER_TASK",
                                             "SLURM_TRES_BIND",
                                             "SLURM_CPUS_PER_TASK",
                                             "SLURM_NTASKS_PER_GPU",
                                             "SLURM_NTASKS_PER_NODE",
                                             "SLURM_NTASKS_PER_SOCKET"};

// The probe inherits the job's task layout, which is valid for every kind of Slurm request.
absl::Status ProbeGpus(std::vector<SlurmNode>& nodes) {
  DSV_ASSIGN_OR_RETURN(const std::filesystem::path worker, FindProgram("dsv-worker"));
  DSV_ASSIGN_OR_RETURN(
      const std::string output,
      CaptureOutput({.argv = {"srun", "--overlap", "--gpu-bind=none", "--input=none", "sh", "-c",
                              kProbe, worker.string()}}));
  for (const absl::string_view line : absl::StrSplit(output, '\n')) {
    SlurmNode node;
    std::istringstream fields{std::string(line)};
    fields >> node.index >> node.allocated_gpus >> node.gpus;
    // A site's prolog may print lines of its own.
    if (fields && node.index >= 0 && node.index < std::ssize(nodes)) nodes[node.index] = node;
  }
  return absl::OkStatus();
}

// Reads each node's GPUs from lines such as "Nodes=n[1-2] CPU_IDs=0-3 GRES=gpu:h100:2(IDX:0-1)".
absl::StatusOr<std::vector<int>> AllocatedGpus(const std::string& job_id) {
  DSV_ASSIGN_OR_RETURN(const std::string job,
                       CaptureOutput({.argv = {"scontrol", "--details", "show", "job", job_id}}));
  std::vector<int> counts;
  for (absl::string_view line : absl::StrSplit(job, '\n')) {
    line = absl::StripAsciiWhitespace(line);
    if (!absl::ConsumePrefix(&line, "Nodes=")) continue;
    int gpus = 0;
    for (const absl::string_view word : absl::StrSplit(line, absl::ByAnyChar(" =,("))) {
      int count = 0;
      if (absl::StartsWith(word, "gpu:") &&
          absl::SimpleAtoi(word.substr(word.rfind(':') + 1), &count)) {
        gpus += count;
      }
    }
    const std::string hosts(line.substr(0, line.find(' ')));
    DSV_ASSIGN_OR_RETURN(const std::string names,
                         CaptureOutput({.argv = {"scontrol", "show", "hostnames", hosts}}));
    counts.insert(counts.end(), std::ranges::count(names, '\n'), gpus);
  }
  return counts;
}

// A Slurm job step may see only some of the GPUs of `--gpus=N`, and none in an exclusive job that
// requested no GPUs. In those cases this takes the counts from the job's allocation.
absl::Status AddGpusThatStepsMiss(std::vector<SlurmNode>& nodes) {
  const char* const total = std::getenv("SLURM_GPUS");
  const char* const job_id = std::getenv("SLURM_JOB_ID");
  const bool has_none =
      std::getenv("SLURM_GPUS_ON_NODE") != nullptr && nodes[0].allocated_gpus == 0;
  if (job_id == nullptr || (total == nullptr && !has_none)) return absl::OkStatus();
  DSV_ASSIGN_OR_RETURN(std::vector<int> counts, AllocatedGpus(job_id));
  if (counts.size() != nodes.size()) return absl::OkStatus();
  // An exclusive job gets more GPUs than it requested, so drop the extras. The request may be
  // TYPE:N.
  const std::string request = total == nullptr ? "" : total;
  if (int wanted = 0; absl::SimpleAtoi(request.substr(request.rfind(':') + 1), &wanted)) {
    for (int extra = std::reduce(counts.begin(), counts.end()) - wanted; extra > 0; --extra) {
      --*std::ranges::max_element(counts);
    }
  }
  for (SlurmNode& node : nodes) node.gpus = node.allocated_gpus = counts[node.index];
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::vector<SlurmNode>> InspectSlurmAllocation(bool wants_gpus) {
  const char* const written = std::getenv("SLURM_JOB_NUM_NODES");
  int count = 0;
  if (written == nullptr || !absl::SimpleAtoi(written, &count) || count < 1) {
    return Invalid("--slurm works only inside an allocation, as under sbatch");
  }
  std::vector<SlurmNode> nodes(count);
  for (int index = 0; index < count; ++index) nodes[index].index = index;
  if (wants_gpus) {
    DSV_RETURN_IF_ERROR(ProbeGpus(nodes));
    DSV_RETURN_IF_ERROR(AddGpusThatStepsMiss(nodes));
  }
  if (std::ranges::any_of(nodes, [](const SlurmNode& node) { return node.gpus > 0; })) {
    std::erase_if(nodes, [](const SlurmNode& node) { return node.gpus == 0; });
  }
  for (const char* name : kRequestVariables) unsetenv(name);
  return nodes;
}

std::vector<std::string> SrunOn(const SlurmNode& node) {
  std::vector<std::string> words = {"srun", "--nodes=1", "--ntasks=1", "--overlap",
                                    absl::StrCat("--relative=", node.index)};
  if (node.allocated_gpus > 0) {
    words.push_back(absl::StrCat("--gpus-per-node=", node.allocated_gpus));
    words.emplace_back("--gpu-bind=none");
  }
  return words;
}

}  // namespace dsv::client
