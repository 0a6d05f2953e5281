#include "client/local/run_request.h"

#include <absl/strings/str_join.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "common/data/json_fields.h"
#include "common/job/job_key.h"
#include "common/job/job_spec.h"
#include "common/system/files.h"
#include "common/system/status_macros.h"

namespace dsv::client {
namespace {

constexpr char kFormat[] = "dsv-train-request";
constexpr int kFormatVersion = 1;

// The keys, and sections, that may change while a run goes on from its checkpoint.
constexpr std::array kAdjustable = {"name",
                                    "steps",
                                    "epochs",
                                    "parallel.",
                                    "optimizer.",
                                    "validation.",
                                    "samples.",
                                    "checkpoint.every_steps",
                                    "checkpoint.keep",
                                    "training.micro_batch_size",
                                    "training.bucket_steps",
                                    "training.recompute",
                                    "training.offload_blocks",
                                    "training.stream_blocks",
                                    "training.memory_limit_gib",
                                    "checkpoint.allow_changed_inputs",
                                    "wandb.",
                                    "scheduling.priority",
                                    "scheduling.min_ranks",
                                    "scheduling.max_restarts",
                                    "scheduling.hang_seconds"};

struct Difference {
  std::string name;
  std::string before;
  std::string now;
};

void Compare(const std::string& name, const std::vector<std::string>& before,
             const std::vector<std::string>& now, std::vector<Difference>& differences) {
  const auto spell = [](const std::vector<std::string>& values) {
    return values.empty() ? "absent" : QuoteValue(absl::StrJoin(values, " "));
  };
  if (before != now) differences.push_back({name, spell(before), spell(now)});
}

void CompareKeys(const std::vector<JobKey>& keys, const JobKey::Message& before,
                 const JobKey::Message& now, std::vector<Difference>& differences) {
  for (const JobKey& key : keys) {
    if (key.is_section()) {
      const auto earlier = key.Sections(before), later = key.Sections(now);
      Compare("the length of " + key.name(), {std::to_string(earlier.size())},
              {std::to_string(later.size())}, differences);
      for (size_t i = 0; i < std::min(earlier.size(), later.size()); ++i) {
        CompareKeys(key.Children(), *earlier[i], *later[i], differences);
      }
    } else {
      Compare(key.name(), key.Values(before), key.Values(now), differences);
    }
  }
}

std::vector<Difference> Differences(RunRequest before, const RunRequest& now) {
  // 0.1.0 stored this 1 where the user had left the key out.
  if (before.spec.parallel().data_parallel() == 1 && !now.spec.parallel().has_data_parallel()) {
    before.spec.mutable_parallel()->clear_data_parallel();
  }
  std::vector<Difference> differences;
  CompareKeys(JobKey::TopLevel(), before.spec, now.spec, differences);
  Compare("the choice of --frames, --size and --model", before.prepare_options, now.prepare_options,
          differences);
  return differences;
}

bool IsIn(const std::string& path, const std::string& folder) {
  std::error_code ignored;
  return std::filesystem::weakly_canonical(path, ignored)
      .string()
      .starts_with(std::filesystem::weakly_canonical(folder, ignored).string() + "/");
}

// Whether `now` can be `before` under another name. The trainer compares their contents.
bool HasMoved(const std::string& before, const std::string& now) {
  std::error_code error;
  return !before.empty() && !now.empty() &&
         (!std::filesystem::exists(before, error) ||
          std::filesystem::equivalent(before, now, error));
}

// `before` as it would have been asked from where things lie now.
RunRequest Relocated(RunRequest before, const RunRequest& now) {
  v1::JobSpec& spec = before.spec;
  if (spec.output() != now.spec.output()) spec.set_name(now.spec.name());
  const std::string& start = now.spec.checkpoint().resume_from();
  if (IsIn(start, now.spec.output()) || IsIn(spec.checkpoint().resume_from(), spec.output()) ||
      HasMoved(spec.checkpoint().resume_from(), start)) {
    spec.mutable_checkpoint()->set_resume_from(start);
  }
  spec.set_output(now.spec.output());
  if (HasMoved(spec.data(), now.spec.data())) spec.set_data(now.spec.data());
  for (int index = 0; index < std::min(spec.datasets_size(), now.spec.datasets_size()); ++index) {
    const std::string& data = now.spec.datasets(index).data();
    if (HasMoved(spec.datasets(index).data(), data)) spec.mutable_datasets(index)->set_data(data);
  }
  if (const std::string& model = now.spec.model().pretrained();
      HasMoved(spec.model().pretrained(), model)) {
    spec.mutable_model()->set_pretrained(model);
  }
  constexpr std::string_view kEncoders = "--model=";
  for (std::string& option : before.prepare_options) {
    for (const std::string& other : now.prepare_options) {
      if (option.starts_with("--model=/") && other.starts_with("--model=/") &&
          HasMoved(option.substr(kEncoders.size()), other.substr(kEncoders.size()))) {
        option = other;
      }
    }
  }
  return before;
}

}  // namespace

absl::Status SaveRunRequest(const RunRequest& request, const std::filesystem::path& file) {
  const nlohmann::json document = {{"format", kFormat},
                                   {"format_version", kFormatVersion},
                                   {"job", JobSpecToYaml(request.spec)},
                                   {"prepare_options", request.prepare_options}};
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
    FillJobDefaults(request.spec);  // Of keys that are newer than the file.
    for (const JsonField& option : root["prepare_options"].Elements()) {
      request.prepare_options.push_back(option.String());
    }
    return request;
  } catch (const JsonError& error) {
    return absl::FailedPreconditionError(absl::StrCat(file.string(), ": ", error.what()));
  }
}

absl::StatusOr<Continuation> PlanContinuation(const EarlierRun& earlier,
                                              const RunRequest& request) {
  const RunRequest& before = earlier.request.value_or(request);
  const v1::JobState state = earlier.job ? earlier.job->state() : v1::JOB_STATE_CANCELLED;
  const bool open = state < v1::JOB_STATE_SUCCEEDED;
  if (open && earlier.job->spec().output() == request.spec.output() && earlier.request &&
      Differences(before, request).empty()) {
    return Continuation{.same_job = true};
  }
  if (!earlier.checkpoint) return Continuation{};

  const std::vector<Difference> differences = Differences(Relocated(before, request), request);
  const std::string holds = request.spec.output() + " holds a run ";
  for (const Difference& difference : differences) {
    const auto covers = [&](const char* key) { return difference.name.starts_with(key); };
    if (std::ranges::any_of(kAdjustable, covers)) continue;
    return absl::FailedPreconditionError(absl::StrCat(
        holds, "in which ", difference.name, " is ", difference.before, ", not ", difference.now,
        "\nRepeat that run's options to go on with it, or choose another --out."));
  }
  const int64_t reached = earlier.checkpoint->step();
  // How many steps a number of epochs makes is the coordinator's to work out.
  const bool in_epochs = request.spec.has_epochs();
  if (differences.empty() &&
      (in_epochs ? state == v1::JOB_STATE_SUCCEEDED : request.spec.steps() == reached)) {
    return Continuation{.finished = true};
  }
  if (in_epochs || request.spec.steps() > reached) {
    return Continuation{.checkpoint = earlier.checkpoint->path()};
  }
  return absl::FailedPreconditionError(absl::StrCat(
      holds, "that has reached step ", reached, ", but steps is ", request.spec.steps(),
      "\nAsk for more steps to go on with it, or choose another --out."));
}

}  // namespace dsv::client
