#include "models/stored/job_defaults.h"

#include <algorithm>
#include <limits>

#include "common/system/status_macros.h"
#include "models/stored/lora_header.h"
#include "models/stored/pretrained.h"

namespace dsv {
namespace {

constexpr int kDefaultLoraRank = 32;

// Returns the highest LoRA rank among the file's layers, or 0 if no file is named.
absl::StatusOr<int> RankOf(const char* key, const std::string& lora_file) {
  if (lora_file.empty()) return 0;
  const absl::StatusOr<LoraHeader> header = ReadLoraHeader(lora_file);
  if (!header.ok()) return Invalid(key, ": ", header.status().message());
  return static_cast<int>(std::min<int64_t>(header->rank, std::numeric_limits<int>::max()));
}

}  // namespace

absl::Status FillPretrainedDefaults(v1::JobSpec& job) {
  const v1::ModelSpec& model = job.model();
  if (model.pretrained().empty()) return absl::OkStatus();
  if (!job.lora().has_rank()) {
    DSV_ASSIGN_OR_RETURN(const int first, RankOf("lora.start_from", job.lora().start_from()));
    DSV_ASSIGN_OR_RETURN(const int second,
                         RankOf("lora.start_from_low_noise", job.lora().start_from_low_noise()));
    const int rank = std::max(first, second);
    job.mutable_lora()->set_rank(rank > 0 ? rank : kDefaultLoraRank);
  }
  if (!job.training().has_timestep_shift()) {
    const absl::StatusOr<Pretrained> found = ReadPretrained(model);
    if (!found.ok()) return Invalid("model.pretrained: ", found.status().message());
    job.mutable_training()->set_timestep_shift(
        found->recipe.training_shift.value_or(found->recipe.shift));
  }
  return absl::OkStatus();
}

}  // namespace dsv
