#include "worker/checkpoint/job_weights.h"

#include <ATen/ATen.h>

#include <memory>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "models/stored/pretrained.h"
#include "worker/checkpoint/lora_file.h"
#include "worker/engine/rank_model.h"
#include "worker/io/errors.h"

namespace dsv::trainer {
namespace {

using model::Parameter;

std::string PretrainedPath(const v1::ModelSpec& spec, const ExpertSpec& expert) {
  const Pretrained model = OrThrow(ReadPretrained(spec));
  if (model.transformers.size() == 2 && spec.has_experts()) {
    return model.transformers[expert.name == "low" ? 1 : 0];
  }
  if (model.transformers.size() == 1 && expert.learns && TrainedExperts(spec) == 1) {
    return model.transformers[0];
  }
  throw JobError(
      absl::StrCat(spec.pretrained(), " does not have as many experts as are needed; ",
                   "name the transformers with --pretrained and --pretrained-low-noise"));
}

enum class Role { kStart, kHelper };

// Returns null if the job names no such file.
std::unique_ptr<LoraFile> OpenLora(Role role, const v1::JobSpec& job, const ExpertSpec& expert,
                                   const model::Model& model) {
  const v1::LoraSpec& lora = job.lora();
  const bool helper = role == Role::kHelper;
  const std::string& first = helper ? lora.helper() : lora.start_from();
  const std::string& second = helper ? lora.helper_low_noise() : lora.start_from_low_noise();
  if (first.empty()) return nullptr;
  const bool is_second = expert.name == "low" && TrainedExperts(job.model()) == 2;
  auto file = std::make_unique<LoraFile>(
      absl::StrCat(helper ? "lora.helper" : "lora.start_from", is_second ? "_low_noise" : ""),
      is_second ? second : first, model, lora.drop_unknown_layers());
  file->CheckExpert(expert.name, /*deliberate=*/first == second);
  if (!helper) file->NoteFrozenChanges();
  return file;
}

// Returns values for the model's adapters that reproduce the LoRA in `file`. Layers and LoRA ranks
// that the file lacks come from `fresh`. Changes that no adapter can express go in `rest`.
WeightSource AdaptersFrom(const LoraFile& file, const model::Model& model,
                          const model::LoraOptions& lora, const WeightSource& fresh,
                          WeightChanges& rest) {
  WeightChanges changes = file.Read(at::kDouble);
  TensorMap values;
  for (const Parameter& parameter : model.parameters()) {
    absl::string_view layer = parameter.name;
    const bool is_a = absl::ConsumeSuffix(&layer, model::kLoraA);
    if (!is_a && !absl::ConsumeSuffix(&layer, model::kLoraB)) continue;
    const auto stored = changes.extract(absl::StrCat(is_a ? kChangeA : kChangeB, layer, ".weight"));
    if (stored.empty()) continue;
    const int64_t axis = is_a ? 0 : 1;
    const int64_t rank = stored.mapped().size(axis);
    if (rank > lora.rank) {
      file.Refuse(absl::StrCat("has rank ", rank, ", but lora.rank is ", lora.rank));
    }
    const at::Tensor& whole = values[parameter.name] =
        fresh(parameter, 0, parameter.elements()).view(parameter.shape).to(at::kDouble);
    whole.narrow(axis, 0, rank).copy_(is_a ? stored.mapped() : stored.mapped() / lora.scale);
  }
  // Extraction tools write a difference of zeros for a tensor that has not changed.
  std::erase_if(changes, [](const auto& change) {
    return change.first.starts_with(kChangeDifference) && !at::any(change.second).is_nonzero();
  });
  rest = Scaled(std::move(changes), 1);
  return [values = std::move(values), fresh](const Parameter& parameter, int64_t begin,
                                             int64_t count) {
    const auto found = values.find(parameter.name);
    if (found == values.end()) return fresh(parameter, begin, count);
    return found->second.flatten().narrow(0, begin, count);
  };
}

// Hashes the helper LoRA's A and B, and not their product, whose rounding varies by device.
uint64_t FingerprintOf(const WeightChanges& changes) {
  const WeightFingerprint fingerprint(at::kCPU);
  const WeightSource watched = fingerprint.Watch(
      [&](const Parameter& named, int64_t, int64_t) { return changes.at(named.name).flatten(); });
  for (const auto& [key, tensor] : changes) watched({.name = key}, 0, tensor.numel());
  return fingerprint.Finish(attention::ProcessGroup());
}

}  // namespace

JobWeights::JobWeights(const v1::JobSpec& job, const ExpertSpec& expert, const model::Model& model,
                       const Checkpoint* checkpoint, const std::string& slot, at::Device device,
                       double lora_strength) {
  const bool resumed = checkpoint != nullptr && expert.learns;
  const bool lora = job.lora().rank() > 0 && expert.learns;
  if (resumed && !lora) {
    source_ = checkpoint->Slot(expert.name, slot);
    return;
  }
  if (job.model().pretrained().empty()) {
    source_ = RandomWeights(job.seed());
    return;
  }
  base_ = PretrainedPath(job.model(), expert);
  source_ = PretrainedWeights(base_, model);
  if (!lora) return;

  source_ = fingerprint_.emplace(device).Watch(source_);
  if (const auto file = OpenLora(Role::kHelper, job, expert, model)) {
    const double strength = job.lora().has_helper_strength() ? job.lora().helper_strength() : 1;
    WeightChanges helper = Scaled(file->Read(at::kFloat), strength);
    helper_fingerprint_ = FingerprintOf(helper);
    source_ = WithChanges(source_, std::move(helper), device);
    base_ += ", with lora.helper,";
  }
  WeightSource adapters = RandomWeights(job.seed());
  if (resumed) {
    adapters = checkpoint->Slot(expert.name, slot);
    frozen_lora_ = checkpoint->ReadFrozenLora(expert.name);
    if (!job.checkpoint().allow_changed_inputs()) {
      expected_ = checkpoint->StateOf(expert.name).base_fingerprint();
    }
  } else if (const auto file = OpenLora(Role::kStart, job, expert, model)) {
    adapters = AdaptersFrom(*file, model, LoraOf(job, model.shape()), adapters, frozen_lora_);
  }
  source_ = [frozen = WithChanges(source_, Scaled(frozen_lora_, lora_strength), device), adapters,
             lora_strength](const Parameter& parameter, int64_t begin, int64_t count) {
    if (parameter.kind != model::ParameterKind::kAdapter) return frozen(parameter, begin, count);
    const at::Tensor values = adapters(parameter, begin, count);
    return parameter.name.ends_with(model::kLoraB) ? values * lora_strength : values;
  };
}

uint64_t JobWeights::CheckBase(const attention::ProcessGroup& ranks,
                               const std::string& advice) const {
  const uint64_t found = fingerprint_ ? fingerprint_->Finish(ranks) + helper_fingerprint_ : 0;
  if (expected_ == 0 || found == expected_) return found;
  throw JobError(absl::StrCat("the base weights in ", base_,
                              " are not those that the checkpoint's LoRA learnt on; ", advice));
}

std::vector<std::string> CheckLoraFiles(const v1::JobSpec& job, const ModelShape& shape,
                                        bool resumed) {
  std::vector<std::string> warnings;
  const auto model = model::MakeModel(shape, {LoraOf(job, shape)});
  for (const ExpertSpec& expert : ExpertsOf(job.model())) {
    for (const Role role : {Role::kHelper, Role::kStart}) {
      if (!expert.learns || (role == Role::kStart && resumed)) continue;
      if (const auto file = OpenLora(role, job, expert, *model)) {
        warnings.insert(warnings.end(), file->warnings().begin(), file->warnings().end());
      }
    }
  }
  return warnings;
}

}  // namespace dsv::trainer
