// A checkpoint records its base model's path, but the model may have moved since.

#pragma once

#include <filesystem>

#include "absl/strings/str_cat.h"
#include "dsv/v1/checkpoint.pb.h"
#include "models/presets.h"
#include "worker/commands/commands.h"
#include "worker/io/errors.h"

namespace dsv::trainer {

inline constexpr char kChangedBaseAdvice[] =
    "name the right ones with --pretrained, or use these with --allow-changed-inputs";

// Returns the checkpoint's job, with the model's paths replaced by any that the flags give.
inline v1::JobSpec JobAsItIsNow(const v1::CheckpointState& state, const WeightFlags& flags) {
  v1::JobSpec job = state.job();
  job.mutable_checkpoint()->set_allow_changed_inputs(flags.allow_changed_inputs);
  const std::string& moved = flags.pretrained.empty() ? flags.model : flags.pretrained;
  if (!moved.empty() && !job.model().pretrained().empty()) {
    job.mutable_model()->set_pretrained(std::filesystem::canonical(moved));
    job.mutable_model()->clear_pretrained_low_noise();
  }
  if (!flags.pretrained_low_noise.empty()) {
    job.mutable_model()->set_pretrained_low_noise(flags.pretrained_low_noise);
  }
  return job;
}

inline void CheckBaseExists(const v1::JobSpec& job, const ExpertSpec& expert) {
  const bool needed = job.lora().rank() > 0 || !expert.learns;
  if (!needed || std::filesystem::exists(job.model().pretrained())) return;
  throw JobError(absl::StrCat("the base model was in ", job.model().pretrained(),
                              ", which is gone; name its new place with --model"));
}

}  // namespace dsv::trainer
