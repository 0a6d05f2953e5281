// The routes of the page that compares runs. They read nothing but the runs' folders.

#include <httplib.h>

#include <algorithm>
#include <array>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/data/json_fields.h"
#include "common/run/metrics_lines.h"
#include "common/run/run_judge.h"
#include "common/run/run_layout.h"
#include "common/run/stored_settings.h"
#include "common/system/files.h"
#include "common/system/status_macros.h"
#include "coordinator/dashboard/dashboard.h"

namespace dsv::dashboard {
namespace {

namespace fs = std::filesystem;
using httplib::Request;
using Json = nlohmann::json;

constexpr size_t kMaxLines = 4000;
constexpr size_t kMaxTextBytes = 1 << 20;

// Keeps evenly spaced lines, and never more than kMaxLines.
class ThinnedLines {
 public:
  void Add(const Json& line) {
    if (seen_++ % stride_ != 0) return;
    lines_.push_back(line);
    lines_.back().erase("rank_attention_seconds");
    if (lines_.size() < kMaxLines) return;
    for (size_t index = 1; index < kMaxLines / 2; ++index) {
      lines_[index] = std::move(lines_[2 * index]);
    }
    lines_.resize(kMaxLines / 2);
    stride_ *= 2;
  }
  const std::vector<Json>& lines() const { return lines_; }

 private:
  std::vector<Json> lines_;
  int64_t seen_ = 0;
  int64_t stride_ = 1;
};

absl::StatusOr<std::vector<Json>> ReadSteps(const fs::path& run) {
  // Steps with a validation loss or a gradient check are rare, so they are downsampled separately.
  std::array<ThinnedLines, 3> kinds;
  Json last;
  const auto add = [&](const Json& line) {
    kinds[line.contains("validation_loss") ? 0 : line.contains("gradient_check") ? 1 : 2].Add(line);
    last = line;
  };
  DSV_RETURN_IF_ERROR(ReadMetricsLines(run, 0, add).status());
  std::vector<Json> steps;
  for (const ThinnedLines& kind : kinds) {
    steps.insert(steps.end(), kind.lines().begin(), kind.lines().end());
  }
  std::ranges::sort(steps, {}, [](const Json& line) { return line["step"].get<int64_t>(); });
  if (!steps.empty() && steps.back()["step"] != last["step"]) steps.push_back(last);
  return steps;
}

// Returns the keys of the job that wrote a checkpoint, or null if they were not stored.
Json ReadSettings(const fs::path& checkpoint) {
  try {
    const Json state = ParseJson(ReadFile(SettingsFileOf(checkpoint), kMaxTextBytes).value_or(""));
    return state.contains("job") ? state["job"] : Json();
  } catch (const JsonError&) {
    return nullptr;
  }
}

// Describes a run's steps, checkpoints, samples and settings.
absl::StatusOr<Content> RunSummary(const fs::path& run, const Request& /*request*/) {
  DSV_ASSIGN_OR_RETURN(const RunContents contents, ReadRunFolder(run));
  DSV_ASSIGN_OR_RETURN(const std::vector<StoredSample> samples, ListSamples(run));
  RunJudge judge;
  DSV_RETURN_IF_ERROR(judge.CatchUp(run));
  Json json = {
      {"folder", run.string()}, {"divergence", judge.divergence()}, {"samples", Json::array()}};
  DSV_ASSIGN_OR_RETURN(json["steps"], ReadSteps(run));

  const std::vector<Verdict> verdicts = judge.Judge(contents.checkpoints);
  if (const auto best = FindBest(verdicts)) {
    json["best"] = {{"step", verdicts[*best].step},
                    {"validation_loss", *verdicts[*best].validation_loss}};
  }
  if (!contents.checkpoints.empty()) {
    json["settings"] = ReadSettings(contents.checkpoints.back().path);
  }
  for (const StoredSample& sample : samples) {
    if (!sample.decoded) continue;
    json["samples"].push_back(
        {{"step", sample.step},
         {"index", sample.prompt},
         {"prompt", ReadFile(PromptFileOf(sample.path), kMaxTextBytes).value_or("")}});
  }
  return Content{json.dump(-1, ' ', false, Json::error_handler_t::replace)};
}

absl::StatusOr<Content> RunVideo(const fs::path& run, const Request& request) {
  DSV_ASSIGN_OR_RETURN(const int64_t step, WholeNumber("the step", request.matches[1]));
  DSV_ASSIGN_OR_RETURN(const int64_t prompt, WholeNumber("the prompt", request.matches[2]));
  DSV_ASSIGN_OR_RETURN(const std::vector<StoredSample> samples, ListSamples(run));
  for (const StoredSample& sample : samples) {
    if (sample.step == step && sample.prompt == prompt) return Video(run, sample.path);
  }
  return absl::NotFoundError("the run has no such sample");
}

}  // namespace

void MountRuns(httplib::Server& server, const std::vector<fs::path>& runs) {
  MountPage(server, "runs.html");
  Route(server, "/api/runs", [count = runs.size()](const Request&) {
    return Content{absl::StrCat(R"({"count":)", count, "}")};
  });
  for (size_t index = 0; index < runs.size(); ++index) {
    const std::string path = absl::StrCat("/api/runs/", index);
    Route(server, path, std::bind_front(RunSummary, runs[index]));
    Route(server, path + R"(/samples/(\d{1,18})/(\d{1,9}))",
          std::bind_front(RunVideo, runs[index]));
  }
}

}  // namespace dsv::dashboard
