#include "client/local/run_request.h"

#include <absl/strings/str_join.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "common/files.h"
#include "common/job_key.h"
#include "common/job_spec.h"
#include "common/json_fields.h"
#include "common/status_macros.h"

namespace dsv::client {
namespace {

constexpr char kFormat[] = "dsv-train-request";
constexpr int kFormatVersion = 1;

// The keys, and sections, that may change while a run goes on from its checkpoint.
constexpr std::array kAdjustable = {"name",
                                    "steps",
                                    "parallel.",
                                    "optimizer.",
                                    "validation.",
                                    "samples.",
                                    "checkpoint.every_steps",
                                    "checkpoint.keep",
                                    "training.micro_batch_size",
                                    "training.recompute",
                                    "training.offload_blocks",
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

std::vector<Difference> Differences(const RunRequest& before, const RunRequest& now) {
  std::vector<Difference> differences;
  CompareKeys(JobKey::TopLevel(), before.spec, now.spec, differences);
  Compare("the choice of --frames, --size and --model", before.prepare_options, now.prepare_options,
          differences);
  return differences;
}

// The job's own, or else the one of this run that it started from.
std::string NewestCheckpoint(const v1::Job& job) {
  if (!job.checkpoints().empty()) return job.checkpoints().rbegin()->path();
  const std::string& start = job.spec().checkpoint().resume_from();
  return start.starts_with(job.spec().output() + "/") ? start : "";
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

absl::StatusOr<Continuation> PlanContinuation(const v1::Job& job,
                                              const std::optional<RunRequest>& earlier,
                                              const RunRequest& request) {
  const std::string checkpoint = NewestCheckpoint(job);
  const std::vector<Difference> differences =
      Differences(earlier.value_or(RunRequest{job.spec()}), request);
  const bool broken = job.state() == v1::JOB_STATE_FAILED || job.state() == v1::JOB_STATE_CANCELLED;
  if (differences.empty() && !broken) return Continuation{.same_job = true};
  if (checkpoint.empty()) return Continuation{};

  const std::string holds = job.spec().output() + " holds a run ";
  for (const Difference& difference : differences) {
    const auto covers = [&](const char* key) { return difference.name.starts_with(key); };
    if (std::ranges::any_of(kAdjustable, covers)) continue;
    return absl::FailedPreconditionError(absl::StrCat(
        holds, "in which ", difference.name, " is ", difference.before, ", not ", difference.now,
        "\nRepeat that run's options to go on with it, or choose another --out."));
  }
  const int64_t reached = job.checkpoints().empty() ? job.training().resumed_step()
                                                    : job.checkpoints().rbegin()->step();
  if (request.spec.steps() > reached) return Continuation{.checkpoint = checkpoint};
  return absl::FailedPreconditionError(absl::StrCat(
      holds, "that has reached step ", reached, ", but steps is ", request.spec.steps(),
      "\nAsk for more steps to go on with it, or choose another --out."));
}

}  // namespace dsv::client
