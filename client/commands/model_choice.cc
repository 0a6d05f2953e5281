#include "client/commands/model_choice.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "client/local/interrupts.h"
#include "common/job/job_key.h"
#include "common/system/files.h"
#include "common/system/install_paths.h"
#include "common/system/status_macros.h"
#include "models/stored/pretrained.h"
#include "models/stored/safetensors_header.h"

namespace dsv::client {
namespace {

constexpr int kDefaultLoraRank = 32;

absl::StatusOr<std::string> Download(const std::string& name) {
  const UniqueFd output(memfd_create("folder", MFD_CLOEXEC));
  if (!output.valid()) return FileError("download", name);
  DSV_ASSIGN_OR_RETURN(SpawnOptions command, PythonCommand("dsv.fetch_model", {name}));
  command.descriptors[STDOUT_FILENO] = output.get();
  DSV_RETURN_IF_ERROR(RunHelper(command));
  DSV_ASSIGN_OR_RETURN(std::string folder, ReadFile(absl::StrCat("/proc/self/fd/", output.get())));
  absl::StripAsciiWhitespace(&folder);
  return folder;
}

absl::StatusOr<int64_t> RankOf(const std::string& lora_file) {
  DSV_ASSIGN_OR_RETURN(const SafetensorsHeader header, ReadSafetensorsHeader(lora_file));
  int64_t rank = 0;
  for (const auto& [key, entry] : header.entries) {
    const bool narrows = absl::StrContains(key, ".lora_A.") || absl::EndsWith(key, "down.weight");
    if (narrows && !entry.shape.empty()) rank = std::max(rank, entry.shape[0]);
  }
  if (rank > 0) return rank;
  return absl::InvalidArgumentError(absl::StrCat("lora.start_from: ", lora_file, " holds no LoRA"));
}

}  // namespace

absl::Status SettleModel(v1::JobSpec& spec) {
  if (const std::string& name = spec.model().pretrained(); !name.empty() && name[0] != '/') {
    DSV_ASSIGN_OR_RETURN(*spec.mutable_model()->mutable_pretrained(), Download(name));
  }
  if (spec.lora().has_rank()) return absl::OkStatus();
  for (const std::string& file : {spec.lora().start_from(), spec.lora().start_from_low_noise()}) {
    if (file.empty()) continue;
    DSV_ASSIGN_OR_RETURN(const int64_t rank, RankOf(file));
    spec.mutable_lora()->set_rank(
        std::max<int>(spec.lora().rank(), std::min<int64_t>(rank, 1 << 30)));
  }
  return absl::OkStatus();
}

bool NamesModel(const v1::JobSpec& spec) {
  v1::ModelSpec model = spec.model();
  model.clear_experts();
  model.clear_expert_boundary();
  model.clear_pretrained_low_noise();
  return model.ByteSizeLong() > 0;
}

absl::Status FineTune(const std::string& model, v1::JobSpec& spec) {
  spec.mutable_model()->set_pretrained(IsHubName(model, "") ? model
                                                            : ResolvePath(model, "").string());
  DSV_RETURN_IF_ERROR(SettleModel(spec));
  const absl::StatusOr<Pretrained> found = ReadPretrained(spec.model());
  if (!found.ok()) {
    return absl::InvalidArgumentError(absl::StrCat(
        "--model: ", found.status().message(),
        "\nTo use only its encoders, name what to train with model.preset or model.pretrained."));
  }
  if (!spec.lora().has_rank()) spec.mutable_lora()->set_rank(kDefaultLoraRank);
  if (!spec.training().has_timestep_shift()) {
    spec.mutable_training()->set_timestep_shift(
        found->recipe.training_shift.value_or(found->recipe.shift));
  }
  return absl::OkStatus();
}

}  // namespace dsv::client
