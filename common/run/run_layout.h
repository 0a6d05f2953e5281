// The paths inside a run's folder, which docs/formats.md describes. Each attempt (one launch of the
// job) has its own subfolder. Every call may block on storage.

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
inline constexpr char kBestLinkName[] = "best";
inline constexpr char kSamplesFolderName[] = "samples";
// A sample's file has this suffix until it has been decoded.
inline constexpr char kUndecodedSuffix[] = ".safetensors";
inline constexpr char kAttemptFileName[] = "attempt.json";
inline constexpr char kPartialSuffix[] = ".partial";
// A file named CHECKPOINT.held-by-JOB stops that checkpoint from being removed.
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
  std::string owner;      // The job that created the newest attempt's folder, or empty if unknown.
  int owner_attempt = 0;  // The attempt whose label names that job.
  // The checkpoints that the run can resume from, oldest first. Their contents are not verified.
  std::vector<StoredCheckpoint> checkpoints;
  // Incomplete checkpoints, and checkpoints of steps that a later attempt has trained again.
  std::vector<StoredCheckpoint> leftovers;
  // The step that the `checkpoint` link points to, even if that checkpoint no longer exists.
  std::optional<int64_t> linked_step;
};

// A missing folder is treated as empty. An unreadable folder is an error.
absl::StatusOr<RunContents> ReadRunFolder(const std::filesystem::path& run);

struct StoredSample {
  int64_t step = 0;
  int prompt = 0;              // The index of its prompt.
  std::filesystem::path path;  // The mp4 file, which exists only if it is `decoded`.
  bool decoded = false;
};

// Lists a run's samples by step and prompt. If two attempts made the same one, the later counts.
absl::StatusOr<std::vector<StoredSample>> ListSamples(const std::filesystem::path& run);
// The text file that holds a sample's prompt.
std::filesystem::path PromptFileOf(std::filesystem::path sample);

// Returns the checkpoint that a user means by `path`. A run's folder means its newest checkpoint,
// and a link means its target. A run's `checkpoint` entry is treated as a link even if copying has
// turned it into a folder. Any other path is returned unchanged.
std::filesystem::path ResolveCheckpoint(const std::filesystem::path& path);
// Returns the checkpoint folder that is or contains `path`, judging only by the path's text.
std::optional<std::filesystem::path> EnclosingCheckpoint(std::filesystem::path path);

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

// Refuses a new output path that contains a URL scheme or an unexpanded shell variable.
absl::Status CheckOutputName(const std::filesystem::path& output);

// Writes, syncs and removes a small file in `folder`.
absl::Status CheckWritable(const std::filesystem::path& folder);

}  // namespace dsv
