#include <absl/strings/ascii.h>
#include <absl/strings/str_cat.h>
#include <unistd.h>

#include "client/commands/commands.h"
#include "client/commands/parameters.h"
#include "client/local/local_run.h"
#include "common/job_key.h"
#include "common/job_spec.h"
#include "common/run_layout.h"
#include "common/status_macros.h"
#include "models/presets.h"

namespace dsv::client {
namespace {

namespace fs = std::filesystem;

bool Exists(const fs::path& path) { return access(path.c_str(), F_OK) == 0; }

bool IsJobFile(const fs::path& path) {
  const std::string extension = absl::AsciiStrToLower(path.extension().string());
  return extension == ".yaml" || extension == ".yml";
}

// The diffusers pipeline that a pretrained transformer is, or lies in. Its encoders suit the model.
std::string PipelineOf(const fs::path& pretrained) {
  if (pretrained.empty()) return "";
  for (const fs::path& folder : {pretrained, pretrained.parent_path()}) {
    if (Exists(folder / "model_index.json")) return folder.string();
  }
  return "";
}

class TrainCommand : public Command {
  Usage Describe() override {
    Usage usage{
        "train",
        "Prepare, train and watch, on a private cluster on this machine",
        {{"SOURCE", &source_, "", "Videos with captions, a prepared folder, or a job file (.yaml)",
          true},
         {"--workers", &workers_, "N", "Ranks that share the job, a worker each (default: 1)"}},
        {"dsv train ./clips --out run/", "dsv train ./clips --out run/ --workers 2 --steps 300",
         "dsv train job.yaml --set sparsity.density=0.1 --set model.preset=small"}};
    usage.notes =
        "Ctrl-C writes a checkpoint. The same command then goes on from it, and one with more\n"
        "--steps takes a finished run further. With no --out, the folder is runs/<SOURCE's "
        "name>.";
    overrides_.AddParameters(usage);
    usage.parameters.insert(
        usage.parameters.end(),
        {{"--frames", &frames_, "N", "For videos: frames in a clip"},
         {"--size", &size_, "WxH", "For videos: the size of a clip"},
         {"--model", &encoders_, "NAME_OR_DIR", "For videos: the Wan model whose encoders to use"},
         {"--slurm", &slurm_, "", "Use every node of the Slurm allocation that this runs in"},
         {"--json", &json_, "", "Print each event as a line of JSON"}});
    return usage;
  }

  absl::Status Run() override {
    DSV_ASSIGN_OR_RETURN(v1::JobSpec spec, ReadSpec());
    if (!workers_ && spec.parallel().ranks() > 0) workers_ = spec.parallel().ranks();
    const v1::DeviceKind device = spec.scheduling().device();
    DSV_ASSIGN_OR_RETURN(const LocalDevices devices,
                         slurm_ ? ChooseSlurmDevices(device, workers_)
                                : ChooseDevices(device, workers_.value_or(1)));
    spec.mutable_scheduling()->set_device(devices.kind());
    spec.mutable_parallel()->set_ranks(devices.workers);

    RunRequest request;
    DSV_ASSIGN_OR_RETURN(request.spec, CompleteJobSpec(std::move(spec)));
    DSV_RETURN_IF_ERROR(CheckFolders(request.spec));
    DSV_RETURN_IF_ERROR(ResolveModel(request.spec.model(), devices.gpus > 0).status());
    DSV_ASSIGN_OR_RETURN(request.prepare_options, PrepareOptions(request.spec));
    return RunLocally(request, devices, json_);
  }

  absl::StatusOr<v1::JobSpec> ReadSpec() const {
    if (source_.empty()) return absl::InvalidArgumentError("SOURCE is empty");
    const fs::path source = ResolvePath(source_, "");
    v1::JobSpec spec;
    if (IsJobFile(source)) {
      DSV_ASSIGN_OR_RETURN(spec, LoadJobFile(source_));
    } else {
      spec.set_data(source.string());
    }
    DSV_RETURN_IF_ERROR(overrides_.Apply(spec));
    if (spec.output().empty())
      spec.set_output(ResolvePath(source.stem().string(), "runs").string());
    if (spec.name().empty()) spec.set_name(fs::path(spec.output()).filename().string());
    return spec;
  }

  static absl::Status CheckFolders(const v1::JobSpec& spec) {
    const fs::path output = spec.output();
    DSV_RETURN_IF_ERROR(CheckOutputName(output));
    const bool ours =
        Exists(output / "cluster" / "cluster.lock") || !spec.checkpoint().resume_from().empty();
    // A run that has prepared its data no longer needs the videos.
    if (!Exists(spec.data()) && !(ours && IsPrepared(output / "data"))) {
      return absl::InvalidArgumentError(
          "data is " + QuoteValue(spec.data()) +
          ", which does not exist; allowed: videos, or a prepared folder");
    }
    if (!ours && (Exists(output / "metrics.jsonl") || Exists(output / "attempts"))) {
      return absl::FailedPreconditionError(
          spec.output() +
          " holds a run that `dsv train` did not start; choose another --out, or go on with it by "
          "--set checkpoint.resume_from=" +
          spec.output());
    }
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<std::string>> PrepareOptions(const v1::JobSpec& spec) const {
    const bool prepared = IsPrepared(spec.data());
    const std::string encoders =
        encoders_.empty() && !prepared ? PipelineOf(spec.model().pretrained()) : encoders_;
    std::vector<std::string> options;
    if (!frames_.empty()) options.push_back("--frames=" + frames_);
    if (!size_.empty()) options.push_back("--size=" + size_);
    if (!encoders.empty()) options.push_back("--model=" + encoders);
    if (prepared && !options.empty()) {
      return absl::InvalidArgumentError(absl::StrCat(options.front(), " applies to videos, but ",
                                                     spec.data(), " is already prepared"));
    }
    return options;
  }

  std::string source_;
  std::optional<int64_t> workers_;
  JobOverrides overrides_;
  std::string frames_;
  std::string size_;
  std::string encoders_;
  bool slurm_ = false;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> MakeTrainCommand() { return std::make_unique<TrainCommand>(); }

}  // namespace dsv::client
