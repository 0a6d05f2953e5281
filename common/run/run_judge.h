#pragma once

#include <bitset>
#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "common/run/run_layout.h"
#include "dsv/v1/statistics.pb.h"

namespace dsv {

// What a run's history says about one of its checkpoints.
struct Verdict {
  int64_t step = 0;
  std::optional<double> validation_loss;
  bool sound = true;
  // No loss has been computed with its weights yet, so it may still turn out to have diverged.
  bool untried = false;
  // It has the lowest loss on its validation set. A run whose validation set has changed has one
  // such checkpoint for each set, and the last of them is the run's best.
  bool best = false;
};

// Decides from a run's losses alone whether it has diverged, which checkpoints are sound (not
// diverged), and which is best. docs/recovery.md gives the rules.
class RunJudge {
 public:
  // Reads the lines that were appended to the run's metrics.jsonl since the last call.
  absl::Status CatchUp(const std::filesystem::path& run);
  // Steps must come in order.
  void Add(const v1::StepMetrics& step);

  // Describes how the run has diverged. It is empty if the run is healthy or has recovered.
  const std::string& divergence() const {
    if (!validation_divergence_.empty()) return validation_divergence_;
    return training_divergence_.empty() ? skipping_ : training_divergence_;
  }
  int64_t last_step() const { return last_step_; }

  std::vector<Verdict> Judge(const std::vector<StoredCheckpoint>& checkpoints) const;

 private:
  static constexpr size_t kRecentSteps = 9;

  struct Validation {
    double loss = 0;
    int set = 0;  // The number of times that the validation set had changed before it.
    bool diverged = false;
  };

  // Returns whether the step's own loss was out of bounds.
  bool AddTrainingLoss(const v1::StepMetrics& step);
  void AddValidation(const v1::StepMetrics& step);
  bool WasTroubled(int64_t step) const;

  int64_t offset_ = 0;
  int64_t last_step_ = 0;
  // Each entry says whether the steps from that one on were in trouble.
  std::map<int64_t, bool> troubled_;

  std::optional<double> usual_loss_;
  double first_loss_ = 0;
  double block_sum_ = 0;
  int block_steps_ = 0;
  std::bitset<kRecentSteps> recent_highs_;
  int skipped_in_a_row_ = 0;
  std::string training_divergence_;
  std::string skipping_;

  std::map<int64_t, Validation> validations_;
  std::string validation_set_;
  int set_changes_ = 0;
  std::optional<double> initial_validation_loss_;
  std::optional<int64_t> lowest_validation_step_;
  std::string validation_divergence_;
  bool must_recover_ = false;  // The run has diverged since its last good validation.
};

// Returns the index of the run's best checkpoint, if any has been validated and has not diverged.
std::optional<size_t> FindBest(const std::vector<Verdict>& verdicts);

}  // namespace dsv
