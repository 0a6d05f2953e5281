// The rules for a job with a recipe, which DSV's Python loop trains in place of the C++ trainer.

#pragma once

#include <absl/status/status.h>

#include <string>

#include "dsv/v1/job_spec.pb.h"

namespace dsv {

inline bool IsRecipe(const v1::JobSpec& spec) { return spec.has_recipe(); }

// Sets `recipe` if the job leaves it out and only the Python loop can train the job's model.
void ChooseRecipe(v1::JobSpec& spec);

// Fills in the keys that come from a recipe's starting files: the LoRA's settings, and the settings
// that a student inherits from the run in `distill.student`. Call this before FillJobDefaults.
absl::Status FillRecipeDefaults(v1::JobSpec& spec);

// Whether FillJobDefaults should give `key` its usual default. It should not if the job's recipe
// would refuse the key, or has a default of its own for it.
bool TakesUsualDefault(const v1::JobSpec& spec, const std::string& key);

// Refuses the keys that the job's recipe cannot honour. In a job without one, it refuses the keys
// that only a recipe reads.
absl::Status CheckRecipe(const v1::JobSpec& spec);

}  // namespace dsv
