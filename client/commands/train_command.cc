#include <absl/strings/ascii.h>
#include <absl/strings/match.h>

#include "client/commands/command.h"
#include "client/commands/model_choice.h"
#include "client/commands/parameters.h"
#include "client/console.h"
#include "client/local/local_run.h"
#include "client/local/run_data.h"
#include "common/job/hub_name.h"
#include "common/job/job_key.h"
#include "common/job/job_settings.h"
#include "common/job/job_spec.h"
#include "common/job/recipe.h"
#include "common/run/run_layout.h"
#include "common/run/stored_settings.h"
#include "common/system/files.h"
#include "common/system/status_macros.h"
#include "models/presets.h"
#include "models/stored/job_defaults.h"
#include "models/stored/pretrained.h"

namespace dsv::client {
namespace {

namespace fs = std::filesystem;

bool IsJobFile(const fs::path& path) {
  const std::string extension = absl::AsciiStrToLower(path.extension().string());
  return extension == ".yaml" || extension == ".yml";
}

// The run that a request resumes, from its own folder or else from `checkpoint.resume_from`.
struct StoredRun {
  RunRequest request;
  // False if the settings come from a checkpoint, which records the prepared data, not the videos.
  bool is_as_requested = false;
};

absl::StatusOr<std::optional<StoredRun>> FindStoredRun(const v1::JobSpec& asked) {
  DSV_ASSIGN_OR_RETURN(const RunContents contents, ReadRunFolder(asked.output()));
  std::string start = asked.checkpoint().resume_from();
  if (!contents.checkpoints.empty()) {
    DSV_ASSIGN_OR_RETURN(const auto request, LoadRunRequest(RequestFile(asked.output())));
    if (request) return StoredRun{*request, true};
    start = asked.output();
  }
  const auto state = start.empty() ? std::nullopt : ReadStoredSettings(start);
  if (!state) return std::nullopt;
  return StoredRun{{.spec = state->job()}};
}

struct {
  std::string source;
  std::optional<int64_t> workers;
  JobOverrides overrides;
  std::string frames;
  std::string size;
  bool slurm = false;
  std::string fps;
  std::string model;
  std::string trigger;
  bool json = false;
  bool dry_run = false;
} flags;

// Chooses the kind of device and the number of ranks, and writes both into `asked`.
absl::StatusOr<LocalDevices> SettleDevices(const v1::JobSpec& run, v1::JobSpec& asked) {
  const v1::JobSpec wanted = InheritSettings(run, asked);
  const v1::DeviceKind device = wanted.scheduling().device();
  // Under Slurm, the current allocation sets the number of ranks, so the run's is not inherited.
  const v1::ParallelSpec& parallel = (flags.slurm ? asked : wanted).parallel();
  std::optional<int64_t> workers = flags.workers;
  if (!workers && parallel.has_ranks()) workers = parallel.ranks();
  DSV_ASSIGN_OR_RETURN(LocalDevices devices, flags.slurm
                                                 ? ChooseSlurmDevices(device, workers)
                                                 : ChooseDevices(device, workers.value_or(1)));
  asked.mutable_scheduling()->set_device(devices.kind());
  asked.mutable_parallel()->set_ranks(devices.workers);
  return devices;
}

absl::StatusOr<v1::JobSpec> ReadSpec() {
  if (flags.source.empty()) return Invalid("SOURCE is empty");
  const fs::path source = ResolvePath(flags.source, "");
  v1::JobSpec spec;
  if (IsJobFile(source)) {
    DSV_ASSIGN_OR_RETURN(spec, LoadJobFile(flags.source));
  } else {
    spec.set_data(source.string());
  }
  DSV_RETURN_IF_ERROR(flags.overrides.Apply(spec));
  if (spec.output().empty()) spec.set_output(ResolvePath(source.stem().string(), "runs").string());
  if (!flags.trigger.empty()) spec.set_trigger(flags.trigger);
  return spec;
}

absl::Status CheckFolders(const v1::JobSpec& spec) {
  const fs::path output = spec.output();
  DSV_RETURN_IF_ERROR(CheckOutputName(output));
  const bool ours =
      PathExists(output / "cluster" / "cluster.lock") || !spec.checkpoint().resume_from().empty();
  DSV_RETURN_IF_ERROR(CheckDataExists(spec));
  if (!ours && (PathExists(output / "metrics.jsonl") || PathExists(output / "attempts"))) {
    return absl::FailedPreconditionError(
        spec.output() +
        " holds a run that `dsv train` did not start; choose another --out, or resume it with "
        "--set checkpoint.resume_from=" +
        spec.output());
  }
  return absl::OkStatus();
}

// Returns whether --model names the weights to train, rather than only the encoders. It names only
// the encoders if the job has its own model, or if the resumed run already uses those encoders.
bool FineTunes(const v1::JobSpec& asked, const RunRequest& run) {
  if (flags.model.empty() || NamesModel(asked)) return false;
  const auto encoders = run.prepare_options.find("--model");
  const std::string& weights = run.spec.model().pretrained();
  return encoders == run.prepare_options.end() || encoders->second != LocateModel(flags.model) ||
         (!weights.empty() && !PathExists(weights));
}

// Omitted options keep the resumed run's values. By default the encoders come from the pipeline
// that contains `pretrained`.
absl::Status ChoosePrepareOptions(std::string pretrained, const RunRequest& run,
                                  RunRequest& request) {
  std::map<std::string, std::string>& options = request.prepare_options;
  options = {{"--frames", flags.frames}, {"--size", flags.size}, {"--fps", flags.fps}};
  if (!flags.model.empty()) options["--model"] = LocateModel(flags.model);
  std::erase_if(options, [](const auto& option) { return option.second.empty(); });
  if (IsAllPrepared(request.spec)) {
    if (!flags.model.empty() && options["--model"] == pretrained) options.erase("--model");
    if (options.empty()) return absl::OkStatus();
    return Invalid(options.begin()->first, " applies to videos, but ",
                   DatasetsOf(request.spec)[0].data(), " is already prepared");
  }
  options.insert(run.prepare_options.begin(), run.prepare_options.end());
  const auto encoders = options.find("--model");
  const bool have_moved = flags.model.empty() && encoders != options.end() &&
                          encoders->second.starts_with('/') && !PathExists(encoders->second);
  if (encoders != options.end() && !have_moved) return absl::OkStatus();

  if (pretrained.empty()) {
    pretrained = request.spec.model().pretrained();
    if (const auto hub = SnapshotAt(pretrained)) pretrained = hub->name + "@" + hub->commit;
  }
  if (pretrained.starts_with('/')) pretrained = PipelineOf(pretrained).string();
  if (!pretrained.empty()) options["--model"] = pretrained;
  return absl::OkStatus();
}

absl::Status Train() {
  DSV_ASSIGN_OR_RETURN(v1::JobSpec asked, ReadSpec());
  DSV_ASSIGN_OR_RETURN(const std::optional<StoredRun> stored, FindStoredRun(asked));
  RunRequest kept = stored ? stored->request : RunRequest();
  flags.overrides.ApplyRemovals(kept.spec);
  const bool fine_tunes = FineTunes(asked, kept);
  if (fine_tunes) asked.mutable_model()->set_pretrained(LocateModel(flags.model));
  // Keep the Hugging Face name. It is later replaced by a local folder that has no encoders yet.
  const std::string pretrained = asked.model().pretrained();
  DSV_ASSIGN_OR_RETURN(const LocalDevices devices, SettleDevices(kept.spec, asked));

  RunRequest request{.spec = InheritSettings(kept.spec, asked)};
  v1::JobSpec& spec = request.spec;
  if (spec.name().empty()) spec.set_name(fs::path(spec.output()).filename().string());
  DSV_RETURN_IF_ERROR(CheckFolders(spec));
  DSV_RETURN_IF_ERROR(SettleModel(spec));
  DSV_RETURN_IF_ERROR(ChoosePrepareOptions(pretrained, kept, request));
  if (IsRecipe(spec)) {
    DSV_RETURN_IF_ERROR(FillRecipeDefaults(spec));
  } else if (absl::Status filled = FillPretrainedDefaults(spec); !filled.ok()) {
    if (!fine_tunes || !absl::StartsWith(filled.message(), "model.")) return filled;
    return Invalid(filled.message(),
                   "\nTo use only the encoders of --model, name what to train with ",
                   "model.preset or model.pretrained.");
  }
  FillRequestDefaults(spec);
  if (stored && stored->is_as_requested) {
    DSV_RETURN_IF_ERROR(CheckSameRun(stored->request, request));
  }
  DSV_RETURN_IF_ERROR(CheckJobSpec(spec));
  if (!IsRecipe(spec)) DSV_RETURN_IF_ERROR(ResolveModel(spec.model(), devices.gpus > 0).status());
  if (!flags.dry_run) return RunLocally(request, devices, flags.json);
  PrintJson(spec);
  return absl::OkStatus();
}

}  // namespace

Command TrainCommand() {
  Command command{
      "train",
      "Prepare, train and watch, on a private cluster on this machine",
      {{"SOURCE", &flags.source, "",
        "Videos with captions, a list of prompts, a prepared folder, or a job file (.yaml)", true},
       {"--workers", &flags.workers, "N",
        "The number of ranks, each with one GPU or a share of the CPU cores (default: 1)"}},
      {"dsv train ./clips --model Wan-AI/Wan2.1-T2V-1.3B-Diffusers",
       "dsv train prompts.txt --model ./wan --recipe distill",
       "dsv train ./clips --out run/ --workers 2 --steps 300",
       "dsv train job.yaml --set sparsity.density=0.1 --set model.preset=small"},
      Train};
  command.notes =
      "Ctrl-C writes a checkpoint. Running the command again resumes the run, and more --steps\n"
      "extend a finished one. Settings that you then leave out keep the run's values, and every\n"
      "change is printed. With no --out, the run's folder is runs/<SOURCE's name>.";
  flags.overrides.AddParameters(command);
  command.parameters.insert(
      command.parameters.end(),
      {{"--frames", &flags.frames, "N", "For videos or prompts: frames in a clip"},
       {"--size", &flags.size, "WxH", "For videos or prompts: the size of a clip"},
       {"--slurm", &flags.slurm, "", "Use every node of the Slurm allocation that this runs in"},
       {"--fps", &flags.fps, "X", "The clips' frame rate (default: the model's)"},
       {"--model", &flags.model, "NAME_OR_DIR", "The model to fine-tune, by default with a LoRA"},
       {"--trigger", &flags.trigger, "WORD",
        "A word to put before each caption; the LoRA's metadata records it"},
       {"--dry-run", &flags.dry_run, "", "Print the job's settings as JSON, and train nothing"},
       {"--json", &flags.json, "", "Print each event as a line of JSON"}});
  return command;
}

}  // namespace dsv::client
