// Where things lie in a run's folder; docs/formats.md describes it. Every call may block on
// storage.

#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dsv/v1/job_spec.pb.h"

namespace dsv {

inline constexpr char kMetricsFileName[] = "metrics.jsonl";
inline constexpr char kCheckpointLinkName[] = "checkpoint";
inline constexpr char kAttemptFileName[] = "attempt.json";
inline constexpr char kPartialSuffix[] = ".partial";
// A file named as a checkpoint, then this and a job's id, keeps that checkpoint from being removed.
inline constexpr char kHoldInfix[] = ".held-by-";

struct StoredCheckpoint {
  int attempt = 0;
  int64_t step = 0;
  std::filesystem::path path;
  bool held = false;
};

struct RunContents {
  bool has_attempts = false;
  int last_attempt = 0;
  std::string owner;  // The job that made the newest attempt's folder; empty if none says.
  // What the run can go on from, oldest first. They are complete, but have not been read.
  std::vector<StoredCheckpoint> checkpoints;
  // Unfinished ones, and those whose steps a later attempt has taken again.
  std::vector<StoredCheckpoint> leftovers;
  // The step that the `checkpoint` link names, whether or not it is still there.
  std::optional<int64_t> linked_step;
};

// A folder that does not exist holds nothing; one that cannot be read is an error.
absl::StatusOr<RunContents> ReadRunFolder(const std::filesystem::path& run);

std::filesystem::path AttemptPath(const std::filesystem::path& run, int attempt);

// The step of a folder called "step-00000500".
std::optional<int64_t> StepOfCheckpoint(const std::filesystem::path& checkpoint);

// What the coordinator writes in an attempt's folder before any rank starts.
struct AttemptLabel {
  std::string job_id;
  std::string token;
};
absl::Status WriteAttemptLabel(const std::filesystem::path& attempt, const AttemptLabel& label);
absl::StatusOr<AttemptLabel> ReadAttemptLabel(const std::filesystem::path& attempt);

// UNAVAILABLE unless `attempt` is the folder that was labelled with `token`. An empty token passes.
absl::Status CheckAttemptFolder(const std::filesystem::path& attempt, const std::string& token);

// UNAVAILABLE unless the job's data and pretrained model can be read.
absl::Status CheckInputsReadable(const std::vector<std::string>& inputs);
std::vector<std::string> InputsOf(const v1::JobSpec& spec);

// Refuses an output that would be made with a URL's scheme or a shell's variable in its name.
absl::Status CheckOutputName(const std::filesystem::path& output);

// Writes, syncs and removes a small file in `folder`.
absl::Status CheckWritable(const std::filesystem::path& folder);

}  // namespace dsv
