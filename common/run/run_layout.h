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
inline constexpr char kBestLinkName[] = "best";
inline constexpr char kSamplesFolderName[] = "samples";
// A sample has this after its name until it has been decoded.
inline constexpr char kUndecodedSuffix[] = ".safetensors";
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
  std::string owner;      // The job that made the newest attempt's folder; empty if none says.
  int owner_attempt = 0;  // The attempt whose label names that job.
  // What the run can resume from, oldest first. They are complete, but have not been read.
  std::vector<StoredCheckpoint> checkpoints;
  // Unfinished ones, and those whose steps a later attempt has taken again.
  std::vector<StoredCheckpoint> leftovers;
  // The step that the `checkpoint` link names, whether or not it is still there.
  std::optional<int64_t> linked_step;
};

// A folder that does not exist holds nothing; one that cannot be read is an error.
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

// The checkpoint that a user means by `path`. A run's folder stands for its newest, and a link for
// its target. So does a run's `checkpoint`, even if copying has made it a folder of its own. Any
// other path is returned as it is.
std::filesystem::path ResolveCheckpoint(const std::filesystem::path& path);
// The folder of the run's checkpoint that `path` is or lies in, going by names alone.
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

// Refuses an output that would be made with a URL's scheme or a shell's variable in its name.
absl::Status CheckOutputName(const std::filesystem::path& output);

// Writes, syncs and removes a small file in `folder`.
absl::Status CheckWritable(const std::filesystem::path& folder);

}  // namespace dsv
