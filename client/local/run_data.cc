#include "client/local/run_data.h"

#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>
#include <unistd.h>

#include <fstream>
#include <string>
#include <vector>

#include "client/console.h"
#include "client/local/interrupts.h"
#include "common/job/job_key.h"
#include "common/job/job_spec.h"
#include "common/job/program.h"
#include "common/job/recipe.h"
#include "common/system/files.h"
#include "common/system/install_paths.h"
#include "common/system/status_macros.h"

namespace dsv::client {
namespace {

namespace fs = std::filesystem;

struct RawDataset {
  int place = 0;
  std::string source;
  std::string trigger;
  fs::path out;
};

std::vector<RawDataset> RawDatasets(const v1::JobSpec& spec) {
  std::vector<RawDataset> raw;
  if (IsProgram(spec)) return raw;
  const std::vector<v1::DatasetSpec> datasets = DatasetsOf(spec);
  for (int place = 0; place < std::ssize(datasets); ++place) {
    if (IsPrepared(datasets[place].data())) continue;
    const std::string name = place == 0 ? "data" : absl::StrCat("data-", place + 1);
    raw.push_back(
        {place, datasets[place].data(), datasets[place].trigger(), fs::path(spec.output()) / name});
  }
  return raw;
}

absl::Status RunPrepare(const RawDataset& dataset, const RunRequest& request, const char* flag,
                        bool to_stderr) {
  std::vector<std::string> arguments = {dataset.source, "--out", dataset.out, flag};
  if (!dataset.trigger.empty()) arguments.push_back("--trigger=" + dataset.trigger);
  if (request.spec.recipe() != "distill") arguments.emplace_back("--needs-clips");
  if (request.spec.training().image_share() > 0) arguments.emplace_back("--first-frames");
  for (const auto& [name, value] : request.prepare_options) {
    arguments.push_back(absl::StrCat(name, "=", value));
  }
  DSV_ASSIGN_OR_RETURN(SpawnOptions command, PythonCommand("dsv.prepare", arguments));
  if (to_stderr) command.descriptors[STDOUT_FILENO] = STDERR_FILENO;
  return RunHelper(command);
}

// A recipe's ranks check its keys too, but they start only after all the data has been encoded.
absl::Status CheckRecipeKeys(const RunRequest& request) {
  const fs::path job = RequestFile(request.spec.output()).replace_filename("checked-job.binpb");
  std::vector<std::string> arguments = {"check", job};
  if (request.prepare_options.contains("--model")) {
    arguments.push_back("--model=" + request.prepare_options.at("--model"));
  }
  DSV_ASSIGN_OR_RETURN(SpawnOptions command, PythonCommand("dsv.recipes", arguments));
  command.descriptors[STDOUT_FILENO] = STDERR_FILENO;
  DSV_RETURN_IF_ERROR(WriteFileAtomically(job, request.spec.SerializeAsString()));
  absl::Status status = RunHelper(command);
  unlink(job.c_str());
  return status;
}

}  // namespace

bool IsPrepared(const fs::path& data) {
  // A raw dataset may have its own manifest.json, so look for our format's name. Our manifest can
  // be huge but starts with that name unless it was edited, so try the first bytes first.
  constexpr char kFormat[] = "\"dsv-prepared\"";
  const fs::path manifest = data / "manifest.json";
  std::string start(4096, '\0');
  if (std::error_code error; data.empty() || !fs::is_regular_file(manifest, error)) return false;
  std::ifstream(manifest).read(start.data(), std::ssize(start));
  return absl::StrContains(start, kFormat) ||
         absl::StrContains(ReadFile(manifest).value_or(""), kFormat);
}

bool IsAllPrepared(const v1::JobSpec& spec) { return RawDatasets(spec).empty(); }

absl::Status CheckDataExists(const v1::JobSpec& spec) {
  for (const RawDataset& dataset : RawDatasets(spec)) {
    if (PathExists(dataset.source) || IsPrepared(dataset.out)) continue;
    return Invalid("data is ", QuoteValue(dataset.source),
                   ", which does not exist; allowed: videos, or a prepared folder");
  }
  return absl::OkStatus();
}

v1::JobSpec WithPreparedData(v1::JobSpec spec) {
  for (const RawDataset& dataset : RawDatasets(spec)) {
    if (spec.datasets().empty()) {
      spec.set_data(dataset.out);
    } else {
      spec.mutable_datasets(dataset.place)->set_data(dataset.out);
    }
  }
  return spec;
}

absl::Status UpdateData(const RunRequest& request, bool goes_on, bool json) {
  const bool may_change = !goes_on || request.spec.checkpoint().allow_changed_inputs();
  if (!goes_on && IsRecipe(request.spec) && !IsAllPrepared(request.spec)) {
    DSV_RETURN_IF_ERROR(CheckRecipeKeys(request));
  }
  for (const RawDataset& dataset : RawDatasets(request.spec)) {
    if (!PathExists(dataset.source)) continue;
    if (may_change || !IsPrepared(dataset.out)) {
      DSV_RETURN_IF_ERROR(RunPrepare(dataset, request, "--allow-drop", json));
      continue;
    }
    const absl::Status same = RunPrepare(dataset, request, "--mend", /*to_stderr=*/true);
    if (absl::IsCancelled(same)) return same;
    if (same.ok()) continue;
    PrintNotice(absl::StrCat(
        "warning: this run keeps the data that it first prepared from ", dataset.source,
        "; to prepare it again, add --set checkpoint.allow_changed_inputs=true"));
  }
  return absl::OkStatus();
}

}  // namespace dsv::client
