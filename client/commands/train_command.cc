#include <absl/strings/ascii.h>
#include <absl/strings/str_cat.h>
#include <unistd.h>

#include <algorithm>

#include "client/commands/commands.h"
#include "client/commands/model_choice.h"
#include "client/commands/parameters.h"
#include "client/local/local_run.h"
#include "client/local/run_data.h"
#include "common/job/job_key.h"
#include "common/job/job_spec.h"
#include "common/run/run_layout.h"
#include "common/system/status_macros.h"
#include "models/presets.h"
#include "models/stored/pretrained.h"

namespace dsv::client {
namespace {

namespace fs = std::filesystem;

bool Exists(const fs::path& path) { return access(path.c_str(), F_OK) == 0; }

bool IsJobFile(const fs::path& path) {
  const std::string extension = absl::AsciiStrToLower(path.extension().string());
  return extension == ".yaml" || extension == ".yml";
}

class TrainCommand : public Command {
  Usage Describe() override {
    Usage usage{
        "train",
        "Prepare, train and watch, on a private cluster on this machine",
        {{"SOURCE", &source_, "", "Videos with captions, a prepared folder, or a job file (.yaml)",
          true},
         {"--workers", &workers_, "N", "Ranks that share the job, a worker each (default: 1)"}},
        {"dsv train ./clips --model Wan-AI/Wan2.1-T2V-1.3B-Diffusers",
         "dsv train ./clips --out run/ --workers 2 --steps 300",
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
         {"--slurm", &slurm_, "", "Use every node of the Slurm allocation that this runs in"},
         {"--fps", &fps_, "X", "For videos: the frame rate (default: the model's)"},
         {"--model", &model_, "NAME_OR_DIR", "The model to fine-tune, by default with a LoRA"},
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

    KeepFormerDefaults(spec);
    RunRequest request;
    DSV_ASSIGN_OR_RETURN(request.prepare_options, ChooseModel(spec));
    DSV_ASSIGN_OR_RETURN(request.spec, CompleteJobSpec(std::move(spec)));
    DSV_RETURN_IF_ERROR(CheckFolders(request.spec));
    DSV_RETURN_IF_ERROR(ResolveModel(request.spec.model(), devices.gpus > 0).status());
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
    DSV_RETURN_IF_ERROR(CheckDataExists(spec));
    if (!ours && (Exists(output / "metrics.jsonl") || Exists(output / "attempts"))) {
      return absl::FailedPreconditionError(
          spec.output() +
          " holds a run that `dsv train` did not start; choose another --out, or go on with it by "
          "--set checkpoint.resume_from=" +
          spec.output());
    }
    return absl::OkStatus();
  }

  static std::optional<RunRequest> EarlierRequest(const v1::JobSpec& spec) {
    return LoadRunRequest(fs::path(spec.output()) / "cluster" / "request.json")
        .value_or(std::nullopt);
  }

  // A run goes on with the defaults that it began with, where those of 0.1.0 have since changed.
  static void KeepFormerDefaults(v1::JobSpec& spec) {
    const std::optional<RunRequest> earlier = EarlierRequest(spec);
    if (!earlier) return;
    const v1::SparsitySpec& before = earlier->spec.sparsity();
    v1::SparsitySpec& now = *spec.mutable_sparsity();
    if (now.rule() == v1::BUDGET_RULE_UNSPECIFIED && before.rule() == v1::BUDGET_RULE_BUDGET) {
      now.set_rule(before.rule());
    }
    if (!now.has_density() && before.density() == 0.125) now.set_density(before.density());
    if (!spec.samples().has_guidance() && earlier->spec.samples().guidance() == 5) {
      spec.mutable_samples()->set_guidance(5);
    }
  }

  // With a model named in the job, --model gives only the encoders. So it did for every run of
  // 0.1.0, and such a run goes on as it began.
  bool FineTunes(const v1::JobSpec& spec) const {
    if (model_.empty() || NamesModel(spec)) return false;
    const std::optional<RunRequest> earlier = EarlierRequest(spec);
    return !earlier || NamesModel(earlier->spec) ||
           !Exists(fs::path(spec.output()) / "checkpoint") ||
           std::ranges::count(earlier->prepare_options, "--model=" + model_) == 0;
  }

  // Settles the job's model, and returns the options that prepare videos for it.
  absl::StatusOr<std::vector<std::string>> ChooseModel(v1::JobSpec& spec) const {
    const bool prepared = IsAllPrepared(spec);
    const bool fine_tunes = FineTunes(spec);
    std::string encoders = prepared && fine_tunes ? "" : model_;
    if (const std::string& pretrained = spec.model().pretrained(); model_.empty() && !prepared) {
      encoders = pretrained.starts_with('/') ? PipelineOf(pretrained).string() : pretrained;
    }
    DSV_RETURN_IF_ERROR(fine_tunes ? FineTune(model_, spec) : SettleModel(spec));

    std::vector<std::string> options;
    if (!frames_.empty()) options.push_back("--frames=" + frames_);
    if (!size_.empty()) options.push_back("--size=" + size_);
    if (!fps_.empty()) options.push_back("--fps=" + fps_);
    if (!encoders.empty()) options.push_back("--model=" + encoders);
    if (prepared && !options.empty()) {
      return absl::InvalidArgumentError(absl::StrCat(options.front(), " applies to videos, but ",
                                                     DatasetsOf(spec)[0].data(),
                                                     " is already prepared"));
    }
    return options;
  }

  std::string source_;
  std::optional<int64_t> workers_;
  JobOverrides overrides_;
  std::string frames_;
  std::string size_;
  bool slurm_ = false;
  std::string fps_;
  std::string model_;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> MakeTrainCommand() { return std::make_unique<TrainCommand>(); }

}  // namespace dsv::client
