#include "common/run/run_judge.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <utility>

#include "absl/strings/str_format.h"
#include "common/run/metrics_lines.h"
#include "common/system/status_macros.h"

namespace dsv {
namespace {

// One step's loss varies tenfold with its timestep, so the usual loss is a mean over many steps.
constexpr int kBlockSteps = 50;
constexpr double kHighOverUsual = 10;
constexpr double kHighOverFirst = 3;
constexpr double kExplodedOverUsual = 1000;
constexpr int kSkippedInARow = 5;
// Overfitting stays well below these rises of the validation loss.
constexpr double kValidationOverInitial = 3;
constexpr double kValidationOverLowest = 10;
// A diverged model's loss also falls again, as it relearns from scratch. So a run has recovered
// only if its loss is below this multiple of its best loss, and below its loss at step 0.
constexpr double kRecoveredOverBest = 2;

// Returns false unless `reference` is positive, since a ratio would then be meaningless.
bool Exceeds(double loss, double factor, double reference) {
  return reference > 0 && loss > factor * reference;
}

// Parses only the fields that RunJudge needs.
v1::StepMetrics ParseStep(const nlohmann::json& line) {
  v1::StepMetrics step;
  step.set_step(line["step"].get<int64_t>());
  step.set_loss(NumberIn(line, "loss").value_or(0));
  step.set_skipped(line.contains("skipped") && line["skipped"] == true);
  if (const auto loss = NumberIn(line, "validation_loss")) step.set_validation_loss(*loss);
  if (const auto loss = NumberIn(line, "initial_validation_loss")) {
    step.set_initial_validation_loss(*loss);
  }
  if (const auto set = line.find("validation_set"); set != line.end() && set->is_string()) {
    step.set_validation_set(set->get<std::string>());
  }
  return step;
}

}  // namespace

absl::Status RunJudge::CatchUp(const std::filesystem::path& run) {
  // After a read error, the next call reads the same lines again, so skip steps already seen.
  const auto add = [this](const nlohmann::json& line) {
    if (const v1::StepMetrics step = ParseStep(line); step.step() > last_step_) Add(step);
  };
  DSV_ASSIGN_OR_RETURN(offset_, ReadMetricsLines(run, offset_, add));
  return absl::OkStatus();
}

void RunJudge::Add(const v1::StepMetrics& step) {
  last_step_ = step.step();
  const bool out_of_bounds = AddTrainingLoss(step);
  AddValidation(step);
  const bool troubled = out_of_bounds || !divergence().empty();
  if (troubled != WasTroubled(last_step_)) troubled_[last_step_] = troubled;
}

bool RunJudge::AddTrainingLoss(const v1::StepMetrics& step) {
  if (step.skipped() || !std::isfinite(step.loss())) {
    if (++skipped_in_a_row_ == kSkippedInARow) {
      skipping_ =
          absl::StrFormat("the loss or gradient was not finite in %d steps in a row, up to step %d",
                          kSkippedInARow, step.step());
    }
    return true;
  }
  skipped_in_a_row_ = 0;
  skipping_.clear();
  // The first loss may be low by chance, so raise it to 1, the least loss of a zero prediction.
  if (!usual_loss_) usual_loss_ = first_loss_ = std::max(step.loss(), 1.0);
  const double ceiling = std::min(kHighOverUsual * *usual_loss_, kHighOverFirst * first_loss_);
  const bool high = Exceeds(step.loss(), 1, ceiling);
  (recent_highs_ <<= 1)[0] = high;
  if (training_divergence_.empty() && high &&
      (recent_highs_.count() > kRecentSteps / 2 ||
       Exceeds(step.loss(), kExplodedOverUsual, *usual_loss_))) {
    training_divergence_ =
        absl::StrFormat("the training loss rose to %.4g at step %d, from under %.4g", step.loss(),
                        step.step(), ceiling);
    must_recover_ = true;
  }
  block_sum_ += step.loss();
  if (++block_steps_ == kBlockSteps) {
    const double mean = block_sum_ / kBlockSteps;
    if (recent_highs_.none() && !Exceeds(mean, kRecoveredOverBest, *usual_loss_)) {
      training_divergence_.clear();
    }
    usual_loss_ = std::min(*usual_loss_, mean);
    block_sum_ = 0;
    block_steps_ = 0;
  }
  return high;
}

void RunJudge::AddValidation(const v1::StepMetrics& step) {
  if (const std::string& set = step.validation_set(); !set.empty() && set != validation_set_) {
    // Losses on different validation sets are not comparable, so start afresh when the set changes.
    // Earlier losses that name no set count as part of the first named set.
    if (!std::exchange(validation_set_, set).empty()) {
      ++set_changes_;
      initial_validation_loss_.reset();
      lowest_validation_step_.reset();
    }
  }
  if (step.has_initial_validation_loss()) initial_validation_loss_ = step.initial_validation_loss();
  if (!step.has_validation_loss()) return;

  const double loss = step.validation_loss();
  const double lowest = lowest_validation_step_ ? validations_[*lowest_validation_step_].loss : NAN;
  const auto rose = [&](double earlier, int64_t earlier_step) {
    return absl::StrFormat("the validation loss rose from %.4g at step %d to %.5g at step %d",
                           earlier, earlier_step, loss, step.step());
  };
  const double over_lowest = must_recover_ ? kRecoveredOverBest : kValidationOverLowest;
  const double over_initial = must_recover_ ? 1 : kValidationOverInitial;
  if (!std::isfinite(loss)) {
    validation_divergence_ =
        absl::StrFormat("the validation loss was not finite at step %d", step.step());
  } else if (Exceeds(loss, over_lowest, lowest)) {
    validation_divergence_ = rose(lowest, *lowest_validation_step_);
  } else if (Exceeds(loss, over_initial, initial_validation_loss_.value_or(0))) {
    validation_divergence_ = rose(*initial_validation_loss_, 0);
  } else {
    validation_divergence_.clear();
    // A good validation loss overrides high training losses, if there is an earlier one to compare.
    const bool compared = initial_validation_loss_ || lowest_validation_step_;
    if (compared) {
      training_divergence_.clear();
      recent_highs_.reset();
    }
    if (training_divergence_.empty() && !(lowest <= loss)) lowest_validation_step_ = step.step();
  }
  must_recover_ = !validation_divergence_.empty() || !training_divergence_.empty();
  validations_[step.step()] = {loss, set_changes_, !divergence().empty()};
}

bool RunJudge::WasTroubled(int64_t step) const {
  const auto after = troubled_.upper_bound(step);
  return after != troubled_.begin() && std::prev(after)->second;
}

std::vector<Verdict> RunJudge::Judge(const std::vector<StoredCheckpoint>& checkpoints) const {
  std::vector<Verdict> verdicts;
  std::map<int, size_t> best_of_set;
  for (const StoredCheckpoint& checkpoint : checkpoints) {
    const int64_t step = checkpoint.step;
    Verdict& verdict = verdicts.emplace_back(Verdict{.step = step});
    const auto validated = validations_.find(step);
    if (validated == validations_.end()) {
      // The next step's loss is the first that was computed with these weights.
      verdict.sound = !WasTroubled(step) && !WasTroubled(step + 1);
      verdict.untried = step == last_step_;
      continue;
    }
    const Validation& validation = validated->second;
    verdict.validation_loss = validation.loss;
    verdict.sound = !validation.diverged;
    if (!verdict.sound) continue;
    size_t& best = best_of_set.try_emplace(validation.set, verdicts.size() - 1).first->second;
    if (validation.loss < *verdicts[best].validation_loss) best = verdicts.size() - 1;
  }
  for (const auto& [set, index] : best_of_set) verdicts[index].best = true;
  return verdicts;
}

std::optional<size_t> FindBest(const std::vector<Verdict>& verdicts) {
  for (size_t index = verdicts.size(); index-- > 0;) {
    if (verdicts[index].best) return index;
  }
  return std::nullopt;
}

}  // namespace dsv
