#include "common/data/job_data.h"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "common/data/clip_list.h"
#include "common/job/job_key.h"
#include "common/job/job_spec.h"
#include "common/system/files.h"
#include "common/system/printable.h"
#include "common/system/status_macros.h"

namespace dsv {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kClipsProbed = 256;
constexpr double kWeightUnits = 1e9;
constexpr double kMaxSteps = 1e9;

std::string ShellWord(const std::string& word) {
  const auto plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || std::string_view("/._-").find(letter) != std::string::npos;
  };
  if (std::ranges::all_of(word, plain)) return word;
  return absl::StrCat("'", absl::StrReplaceAll(word, {{"'", "'\\''"}}), "'");
}

// Returns the `dsv prepare` command that would turn raw videos into the data that this job needs.
std::string HowToPrepare(const v1::JobSpec& spec, const v1::DatasetSpec& dataset) {
  const std::string out = dataset.data() + "-prepared";
  std::string command =
      absl::StrCat("dsv prepare ", ShellWord(dataset.data()), " --out ", ShellWord(out));
  if (fs::path model = spec.model().pretrained(); !model.empty()) {
    if (PathExists(model.parent_path() / "model_index.json")) model = model.parent_path();
    const bool has_encoders = !PathExists(model) || PathExists(model / "vae");
    absl::StrAppend(&command, " --model ",
                    has_encoders ? ShellWord(model.string()) : "DIFFUSERS_PIPELINE");
  }
  if (!dataset.trigger().empty()) {
    absl::StrAppend(&command, " --trigger=", ShellWord(dataset.trigger()));
  }
  return absl::StrCat("; to train on raw clips, run `", command, "`, and name ", out, " instead");
}

absl::Status Refuse(const fs::path& folder, const absl::Status& cause) {
  return {cause.code(),
          Printable(absl::StrCat("data is ", folder.string(), ": ", cause.message()))};
}

std::string DescribeEncoding(const Manifest& manifest) {
  return absl::StrFormat("%d channels, a stride of %dx%dx%d, text of %dx%d, and tensors [%s][%s]",
                         manifest.channels, manifest.stride.frames, manifest.stride.height,
                         manifest.stride.width, manifest.text_tokens, manifest.text_dim,
                         absl::StrJoin(manifest.clip_tensors, ", "),
                         absl::StrJoin(manifest.caption_tensors, ", "));
}

absl::StatusOr<Dataset> OpenDataset(const v1::JobSpec& spec, const v1::DatasetSpec& wanted,
                                    const ManifestOptions& options) {
  absl::StatusOr<PreparedData> data = OpenPreparedData(wanted.data(), options);
  if (absl::IsNotFound(data.status())) {
    if (access(wanted.data().c_str(), F_OK) != 0) return FileError("read", wanted.data());
    return absl::NotFoundError(absl::StrCat(data.status().message(), HowToPrepare(spec, wanted)));
  }
  DSV_RETURN_IF_ERROR(data.status());
  // A folder of prompts stores the tensor `video_shape` in place of each clip. Distillation may mix
  // such folders with folders of clips, so its ranks check each folder's tensors instead of us.
  std::vector<std::string>& tensors = data->manifest.clip_tensors;
  if (spec.recipe() == "distill") {
    tensors.clear();
  } else if (std::ranges::count(tensors, "video_shape") > 0) {
    return Invalid("it holds only prompts, but this job needs clips; allowed with prompts: ",
                   "the recipe distill");
  }
  if (!wanted.trigger().empty() && wanted.trigger() != data->manifest.trigger) {
    return Invalid("datasets.trigger is ", QuoteValue(wanted.trigger()),
                   ", but its captions were encoded with ",
                   data->manifest.trigger.empty() ? "none" : QuoteValue(data->manifest.trigger),
                   "; repeat its `dsv prepare` with --trigger=", ShellWord(wanted.trigger()),
                   ", which encodes only the captions again");
  }
  return Dataset{wanted.data(), std::move(data->manifest), std::move(data->clips)};
}

absl::Status AddToSummary(const Dataset& dataset, int64_t repeats, Manifest& summary) {
  Manifest own = dataset.manifest;
  own.empty_text = dataset.folder / own.empty_text;
  own.example.file = dataset.folder / own.example.file;
  own.training_draws *= repeats;
  if (summary.training_draws == 0) {
    summary = std::move(own);
    return absl::OkStatus();
  }
  if (DescribeEncoding(own) != DescribeEncoding(summary)) {
    return Invalid("it has ", DescribeEncoding(own), ", but the first dataset has ",
                   DescribeEncoding(summary), "; prepare them all with the same --model");
  }
  absl::StrAppend(&summary.fingerprint, "+", own.fingerprint);
  summary.buckets.insert(summary.buckets.end(), own.buckets.begin(), own.buckets.end());
  summary.training_draws += own.training_draws;
  summary.validation_clips += own.validation_clips;
  if (summary.example.shape.frames == 1 && own.example.shape.frames > 1) {
    summary.example = own.example;
  }
  return absl::OkStatus();
}

absl::StatusOr<JobData> OpenDatasets(const v1::JobSpec& spec, const std::string& fingerprint,
                                     int64_t max_clips_kept) {
  const std::vector<v1::DatasetSpec> wanted = DatasetsOf(spec);
  const bool weighted = std::ranges::any_of(wanted, &v1::DatasetSpec::has_weight);
  std::vector<std::string> versions = absl::StrSplit(fingerprint, '+');
  versions.resize(wanted.size());
  JobData data;
  for (size_t i = 0; i < wanted.size(); ++i) {
    absl::StatusOr<Dataset> dataset = OpenDataset(spec, wanted[i], {versions[i], max_clips_kept});
    const int64_t repeats = std::max(wanted[i].repeats(), 1);
    const absl::Status status =
        dataset.ok() ? AddToSummary(*dataset, repeats, data.summary) : dataset.status();
    if (!status.ok()) return Refuse(wanted[i].data(), status);
    const double weight = wanted[i].has_weight() ? wanted[i].weight() : 1;
    dataset->weight =
        weighted ? std::llround(weight * kWeightUnits) : repeats * dataset->manifest.training_draws;
    data.datasets.push_back(*std::move(dataset));
  }
  return data;
}

absl::Status ProbeFiles(const Dataset& dataset) {
  const auto probe = [&](const std::string& name) {
    const fs::path file = dataset.folder / name;
    return access(file.c_str(), R_OK) == 0 ? absl::OkStatus() : FileError("read", file);
  };
  const int64_t clips = dataset.clips->size(), probed = std::min(clips, kClipsProbed);
  for (int64_t i = 0; i < probed; ++i) {
    DSV_ASSIGN_OR_RETURN(const StoredClip clip, dataset.clips->At(i * clips / probed));
    DSV_RETURN_IF_ERROR(probe(clip.file));
  }
  return probe(dataset.manifest.empty_text);
}

fs::path HoldFile(const Dataset& dataset, const fs::path& run_folder) {
  return dataset.folder / "holds" /
         absl::StrFormat("%s-%016x", dataset.manifest.fingerprint, fs::hash_value(run_folder));
}

}  // namespace

absl::StatusOr<JobData> ReadJobData(const v1::JobSpec& spec, const std::string& fingerprint) {
  return OpenDatasets(spec, fingerprint, std::numeric_limits<int64_t>::max());
}

absl::StatusOr<Manifest> InspectJobData(const v1::JobSpec& spec) {
  DSV_ASSIGN_OR_RETURN(JobData data, OpenDatasets(spec, "", kClipsProbed));
  for (const Dataset& dataset : data.datasets) {
    const absl::Status status = ProbeFiles(dataset);
    if (!status.ok()) return Refuse(dataset.folder, status);
  }
  return std::move(data.summary);
}

absl::Status ResolveEpochs(const Manifest& summary, v1::JobSpec& spec) {
  if (!spec.has_epochs()) return absl::OkStatus();
  // The factor below 1 stops rounding error from turning 1.1 epochs of 10 clips into 12 clips.
  const double draws = spec.epochs() * static_cast<double>(summary.training_draws) * (1 - 1e-12);
  const double steps = std::ceil(draws / spec.training().batch_size());
  if (steps > kMaxSteps) {
    return Invalid(absl::StrFormat("epochs is %g, which takes %.0f steps; allowed: %.0f",
                                   spec.epochs(), steps, kMaxSteps));
  }
  spec.set_steps(static_cast<int64_t>(steps));
  spec.clear_epochs();
  return absl::OkStatus();
}

absl::Status HoldJobData(const JobData& data, const fs::path& run_folder) {
  absl::Status status;  // Continue after an error, since only one dataset may be read-only.
  for (const Dataset& dataset : data.datasets) {
    const fs::path file = HoldFile(dataset, run_folder);
    status.Update(CreateFolders(file.parent_path()));
    status.Update(WriteFileAtomically(file, run_folder.string() + "\n"));
  }
  return status;
}

void ReleaseJobData(const JobData& data, const fs::path& run_folder) {
  for (const Dataset& dataset : data.datasets) unlink(HoldFile(dataset, run_folder).c_str());
}

}  // namespace dsv
