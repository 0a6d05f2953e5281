#include "client/local/run_request.h"

#include <absl/strings/str_cat.h>
#include <absl/strings/str_split.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "common/data/json_fields.h"
#include "common/job/hub_name.h"
#include "common/job/job_key.h"
#include "common/job/job_settings.h"
#include "common/job/job_spec.h"
#include "common/job/program.h"
#include "common/job/recipe.h"
#include "common/system/files.h"
#include "common/system/status_macros.h"
#include "models/presets.h"

namespace dsv::client {
namespace {

constexpr char kFormat[] = "dsv-train-request";
constexpr int kFormatVersion = 1;

// Changing a key that starts with one of these prefixes makes the request a different run.
constexpr std::array kIdentity = {"seed",       "model.",          "lora.rank",
                                  "lora.alpha", "lora.layers",     "lora.start_from",
                                  "recipe",     "distill.student", "causal.chunk_frames"};
// These name the run's inputs, which may change under `checkpoint.allow_changed_inputs`.
constexpr std::array kInputs = {"model.pretrained", "datasets.data", "datasets.trigger", "--"};

bool IsIn(const std::string& path, const std::string& folder) {
  std::error_code ignored;
  return (std::filesystem::weakly_canonical(path, ignored).string() + "/")
      .starts_with(std::filesystem::weakly_canonical(folder, ignored).string() + "/");
}

// Whether the path `now` may be `before` after a move. The trainer later compares the contents.
bool HasMoved(const std::string& before, const std::string& now) {
  std::error_code error;
  return before.starts_with('/') && now.starts_with('/') &&
         (!PathExists(before) || std::filesystem::equivalent(before, now, error));
}

// Rewrites `data` as a list, so that `data: a` and `datasets: [a]` compare equal.
RunRequest WithDatasets(RunRequest request) {
  const std::vector<v1::DatasetSpec> datasets = DatasetsOf(request.spec);
  request.spec.mutable_datasets()->Assign(datasets.begin(), datasets.end());
  request.spec.clear_data();
  request.spec.clear_trigger();
  return request;
}

// Returns the changed settings, ignoring paths that differ only because their files have moved.
std::vector<v1::SettingChange> RealChanges(const RunRequest& earlier, const RunRequest& later) {
  RunRequest before = WithDatasets(earlier);
  const RunRequest now = WithDatasets(later);
  for (int i = 0; i < std::min(before.spec.datasets_size(), now.spec.datasets_size()); ++i) {
    const std::string& data = now.spec.datasets(i).data();
    if (HasMoved(before.spec.datasets(i).data(), data)) {
      before.spec.mutable_datasets(i)->set_data(data);
    }
  }
  std::vector<v1::SettingChange> changes = ChangesBetween(before, now);
  std::erase_if(changes, [](const v1::SettingChange& change) {
    return HasMoved(change.before(), change.now());
  });
  return changes;
}

absl::Status AnotherRun(const RunRequest& now, const v1::SettingChange& change, bool is_input) {
  const auto spell = [](const std::string& value) {
    return value.empty() ? "absent" : QuoteValue(value);
  };
  return absl::FailedPreconditionError(absl::StrCat(
      now.spec.output(), " holds a run in which ", change.key(), " is ", spell(change.before()),
      ", not ", spell(change.now()), "\nTo start a new run, choose another --out. To resume this ",
      is_input ? "one on the new inputs, add --set checkpoint.allow_changed_inputs=true."
               : "one, leave that setting out."));
}

}  // namespace

std::string LocateModel(const std::string& name_or_path) {
  return IsHubName(name_or_path, "") ? name_or_path : ResolvePath(name_or_path, "").string();
}

void FillRequestDefaults(v1::JobSpec& spec) {
  FillJobDefaults(spec);
  if (!spec.model().pretrained().empty() || IsProgram(spec) || IsRecipe(spec)) return;
  const absl::StatusOr<v1::ModelSpec> model =
      ResolveModel(spec.model(), spec.scheduling().device() == v1::DEVICE_KIND_GPU);
  if (model.ok()) spec.mutable_model()->set_preset(model->preset());
}

std::filesystem::path RequestFile(const std::filesystem::path& run) {
  return run / "cluster" / "request.json";
}

absl::Status SaveRunRequest(const RunRequest& request, const std::filesystem::path& file) {
  std::vector<std::string> options;
  options.reserve(request.prepare_options.size());
  for (const auto& [name, value] : request.prepare_options) {
    options.push_back(absl::StrCat(name, "=", value));
  }
  const nlohmann::json document = {{"format", kFormat},
                                   {"format_version", kFormatVersion},
                                   {"job", JobSpecToYaml(request.spec)},
                                   {"prepare_options", options}};
  return WriteFileAtomically(
      file, document.dump(2, ' ', false, nlohmann::json::error_handler_t::replace) + "\n");
}

absl::StatusOr<std::optional<RunRequest>> LoadRunRequest(const std::filesystem::path& file) {
  if (access(file.c_str(), F_OK) != 0) return std::nullopt;
  try {
    const nlohmann::json document = ReadJsonFile(file);
    const JsonField root(document);
    CheckFormat(root, kFormat, kFormatVersion);
    RunRequest request;
    DSV_ASSIGN_OR_RETURN(request.spec, ParseJobYaml(root["job"].String(), "/"));
    FillRequestDefaults(request.spec);  // Some keys may be newer than the file.
    for (const JsonField& option : root["prepare_options"].Elements()) {
      const auto [name, value] = std::pair<std::string, std::string>(
          absl::StrSplit(option.String(), absl::MaxSplits('=', 1)));
      request.prepare_options[name] = name == "--model" ? LocateModel(value) : value;
    }
    return request;
  } catch (const JsonError& error) {
    return absl::FailedPreconditionError(absl::StrCat(file.string(), ": ", error.what()));
  }
}

std::vector<v1::SettingChange> ChangesBetween(const RunRequest& before, const RunRequest& now) {
  std::vector<v1::SettingChange> changes = ChangedSettings(before.spec, now.spec);
  std::map<std::string, v1::SettingChange> options;
  for (const auto& [name, value] : before.prepare_options) options[name].set_before(value);
  for (const auto& [name, value] : now.prepare_options) options[name].set_now(value);
  for (auto& [name, change] : options) {
    change.set_key(name);
    if (change.before() != change.now()) changes.push_back(change);
  }
  return changes;
}

absl::Status CheckSameRun(const RunRequest& before, const RunRequest& now) {
  for (const v1::SettingChange& change : RealChanges(before, now)) {
    const auto covers = [&](const char* start) { return change.key().starts_with(start); };
    const bool is_input = std::ranges::any_of(kInputs, covers);
    if (is_input ? !now.spec.checkpoint().allow_changed_inputs()
                 : std::ranges::any_of(kIdentity, covers)) {
      return AnotherRun(now, change, is_input);
    }
  }
  // Reject a new `resume_from`, which would be ignored since the run's own checkpoints come first.
  v1::SettingChange start;
  start.set_key("checkpoint.resume_from");
  start.set_before(before.spec.checkpoint().resume_from());
  start.set_now(now.spec.checkpoint().resume_from());
  const bool allowed = start.now().empty() || start.now() == start.before() ||
                       IsIn(start.now(), now.spec.output()) ||
                       HasMoved(start.before(), start.now());
  return allowed ? absl::OkStatus() : AnotherRun(now, start, /*is_input=*/false);
}

absl::StatusOr<Continuation> PlanContinuation(const EarlierRun& earlier,
                                              const RunRequest& request) {
  const RunRequest& before = earlier.request ? *earlier.request : request;
  const v1::JobState state = earlier.job ? earlier.job->state() : v1::JOB_STATE_CANCELLED;
  const v1::CheckpointSpec &was = before.spec.checkpoint(), &is = request.spec.checkpoint();
  const bool same_start = was.resume_from() == is.resume_from() &&
                          was.allow_changed_inputs() == is.allow_changed_inputs();
  if (earlier.job && state < v1::JOB_STATE_SUCCEEDED && earlier.request && same_start &&
      earlier.job->spec().output() == request.spec.output() &&
      ChangesBetween(before, request).empty()) {
    return Continuation{.same_job = true};
  }
  if (!earlier.checkpoint) return Continuation{};

  const int64_t reached = earlier.checkpoint->step();
  // The steps alone do not show that a run is complete if its length is in epochs, which the
  // coordinator converts, or if it is a program, which may have work left after its last step.
  const bool open_ended =
      request.spec.has_epochs() || (IsProgram(request.spec) && request.spec.steps() >= reached);
  if (RealChanges(before, request).empty() &&
      (open_ended ? state == v1::JOB_STATE_SUCCEEDED : request.spec.steps() == reached)) {
    return Continuation{.finished = true};
  }
  if (open_ended || request.spec.steps() > reached) {
    return Continuation{.checkpoint = earlier.checkpoint->path()};
  }
  return absl::FailedPreconditionError(absl::StrCat(
      request.spec.output(), " holds a run that has reached step ", reached, ", but steps is ",
      request.spec.steps(), "\nAsk for more steps to resume it, or choose another --out."));
}

}  // namespace dsv::client
