#include "common/run/run_layout.h"

#include <algorithm>
#include <map>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/data/json_fields.h"
#include "common/system/files.h"
#include "common/system/status_macros.h"

namespace dsv {
namespace {

namespace fs = std::filesystem;

constexpr char kLabelFormat[] = "dsv-attempt";
constexpr size_t kMaxLabelBytes = 4096;
// Folders with higher numbers are ignored, because the next attempt's number could overflow.
constexpr int kMaxAttemptFolder = 1'000'000'000;

// Returns NOT_FOUND only if the folder does not exist.
absl::StatusOr<std::vector<std::string>> NamesIn(const fs::path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    names.push_back(entry->path().filename().string());
  }
  if (!error) return names;
  const bool absent =
      error == std::errc::no_such_file_or_directory || error == std::errc::not_a_directory;
  return absl::Status(absent ? absl::StatusCode::kNotFound : absl::StatusCode::kUnavailable,
                      absl::StrCat("cannot read ", folder.string(), ": ", error.message()));
}

// The numbers of a run's attempts, newest first.
absl::StatusOr<std::vector<int>> ListAttempts(const fs::path& run) {
  DSV_ASSIGN_OR_RETURN(const std::vector<std::string> names, NamesIn(run / "attempts"));
  std::vector<int> attempts;
  for (const std::string& name : names) {
    int number = 0;
    if (absl::SimpleAtoi(name, &number) && number > 0 && number < kMaxAttemptFolder &&
        name == absl::StrCat(number)) {
      attempts.push_back(number);
    }
  }
  std::ranges::sort(attempts, std::greater());
  return attempts;
}

// Call this for the newest attempt first. It appends to `contents.checkpoints`, newest first.
absl::Status AddCheckpoints(const fs::path& run, int attempt, RunContents& contents) {
  const fs::path folder = AttemptPath(run, attempt) / "checkpoints";
  absl::StatusOr<std::vector<std::string>> names = NamesIn(folder);
  if (!names.ok()) return absl::IsNotFound(names.status()) ? absl::OkStatus() : names.status();
  std::ranges::sort(*names);
  std::vector<StoredCheckpoint> complete;
  for (const std::string& name : *names) {
    const std::string stem(absl::StripSuffix(name, kPartialSuffix));
    const std::optional<int64_t> step = StepOfCheckpoint(stem);
    if (!step) continue;
    const auto hold = std::ranges::lower_bound(*names, name + kHoldInfix);
    const bool held = hold != names->end() && hold->starts_with(name + kHoldInfix);
    (stem == name ? complete : contents.leftovers).push_back({attempt, *step, folder / name, held});
  }
  std::ranges::sort(complete, std::greater(), &StoredCheckpoint::step);
  for (StoredCheckpoint& checkpoint : complete) {
    const bool retaken =
        !contents.checkpoints.empty() && checkpoint.step >= contents.checkpoints.back().step;
    (retaken ? contents.leftovers : contents.checkpoints).push_back(std::move(checkpoint));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<RunContents> ReadRunFolder(const fs::path& run) {
  RunContents contents;
  std::error_code not_a_link;
  contents.linked_step = StepOfCheckpoint(fs::read_symlink(run / kCheckpointLinkName, not_a_link));
  const absl::StatusOr<std::vector<int>> attempts = ListAttempts(run);
  if (absl::IsNotFound(attempts.status())) return contents;
  DSV_RETURN_IF_ERROR(attempts.status());
  contents.has_attempts = true;
  for (const int attempt : *attempts) {
    contents.last_attempt = std::max(contents.last_attempt, attempt);
    if (contents.owner.empty()) {
      const absl::StatusOr<AttemptLabel> label = ReadAttemptLabel(AttemptPath(run, attempt));
      if (absl::IsUnavailable(label.status())) return label.status();
      if (label.ok()) {
        contents.owner = label->job_id;
        contents.owner_attempt = attempt;
      }
    }
    DSV_RETURN_IF_ERROR(AddCheckpoints(run, attempt, contents));
  }
  std::ranges::reverse(contents.checkpoints);
  return contents;
}

absl::StatusOr<std::vector<StoredSample>> ListSamples(const fs::path& run) {
  std::vector<StoredSample> samples;
  const absl::StatusOr<std::vector<int>> attempts = ListAttempts(run);
  if (absl::IsNotFound(attempts.status())) return samples;
  DSV_RETURN_IF_ERROR(attempts.status());
  std::map<std::pair<int64_t, int>, StoredSample> newest;
  for (const int attempt : *attempts) {
    const fs::path folder = AttemptPath(run, attempt) / kSamplesFolderName;
    absl::StatusOr<std::vector<std::string>> names = NamesIn(folder);
    if (absl::IsNotFound(names.status())) continue;
    DSV_RETURN_IF_ERROR(names.status());
    std::ranges::sort(*names);  // Sorting puts each video before its undecoded file.
    for (const std::string& name : *names) {
      const fs::path video = std::string(absl::StripSuffix(name, kUndecodedSuffix));
      const std::vector<std::string> words = absl::StrSplit(video.stem().string(), '-');
      StoredSample sample{.path = folder / video, .decoded = video == name};
      if (video.extension() == ".mp4" && words.size() == 3 && words[0] == "step" &&
          absl::SimpleAtoi(words[1], &sample.step) && absl::SimpleAtoi(words[2], &sample.prompt)) {
        newest.try_emplace({sample.step, sample.prompt}, sample);
      }
    }
  }
  for (auto& [key, sample] : newest) samples.push_back(std::move(sample));
  return samples;
}

fs::path PromptFileOf(fs::path sample) { return sample.replace_extension(".txt"); }

fs::path ResolveCheckpoint(const fs::path& path) {
  const fs::path given = path.has_filename() ? path : path.parent_path();
  std::error_code error;
  const bool link = fs::is_symlink(given, error);
  for (const fs::path& run :
       {given, !link && given.filename() == kCheckpointLinkName ? given.parent_path() : given}) {
    const absl::StatusOr<RunContents> contents = ReadRunFolder(run);
    if (contents.ok() && !contents->checkpoints.empty()) return contents->checkpoints.back().path;
  }
  const fs::path target = link ? fs::canonical(given, error) : given;
  return target.empty() ? given : target;
}

std::optional<fs::path> EnclosingCheckpoint(fs::path path) {
  for (; path.has_relative_path(); path = path.parent_path()) {
    const fs::path holder = path.parent_path();
    if (StepOfCheckpoint(path) && holder.filename() == "checkpoints" &&
        holder.parent_path().parent_path().filename() == "attempts") {
      return path;
    }
  }
  return std::nullopt;
}

fs::path AttemptPath(const fs::path& run, int attempt) {
  return run / "attempts" / absl::StrCat(attempt);
}

std::optional<int64_t> StepOfCheckpoint(const fs::path& checkpoint) {
  const std::string name = checkpoint.filename().string();
  absl::string_view digits = name;
  int64_t step = 0;
  if (!absl::ConsumePrefix(&digits, "step-") || !absl::SimpleAtoi(digits, &step) || step < 0) {
    return std::nullopt;
  }
  return step;
}

absl::Status WriteAttemptLabel(const fs::path& attempt, const AttemptLabel& label) {
  const nlohmann::json document = {{"format", kLabelFormat},
                                   {"format_version", 1},
                                   {"job_id", label.job_id},
                                   {"token", label.token}};
  return WriteFileAtomically(attempt / kAttemptFileName, document.dump(2) + "\n");
}

absl::StatusOr<AttemptLabel> ReadAttemptLabel(const fs::path& attempt) {
  const fs::path file = attempt / kAttemptFileName;
  const absl::StatusOr<std::string> text = ReadFile(file, kMaxLabelBytes);
  if (absl::IsNotFound(text.status())) return text.status();
  if (!text.ok()) return absl::UnavailableError(text.status().message());
  try {
    const nlohmann::json document = ParseJson(*text);
    const JsonField root(document);
    CheckFormat(root, kLabelFormat, 1);
    return AttemptLabel{root["job_id"].String(), root["token"].String()};
  } catch (const JsonError& error) {
    return absl::DataLossError(absl::StrCat(file.string(), ": ", error.what()));
  }
}

}  // namespace dsv
