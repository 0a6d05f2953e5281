#include "worker/checkpoint/job_weights.h"

#include "absl/strings/str_cat.h"
#include "models/stored/pretrained.h"
#include "worker/checkpoint/lora_file.h"
#include "worker/engine/rank_model.h"
#include "worker/io/errors.h"

namespace dsv::trainer {
namespace {

std::string PretrainedPath(const v1::ModelSpec& spec, const ExpertSpec& expert) {
  const Pretrained model = OrThrow(ReadPretrained(spec.pretrained(), spec.pretrained_low_noise()));
  if (model.transformers.size() != ExpertsOf(spec).size()) {
    throw JobError(spec.pretrained() + " does not have as many experts as the job's model");
  }
  return expert.name == "low" ? model.transformers[1] : model.transformers[0];
}

WeightSource FirstAdapters(const v1::JobSpec& job, const ExpertSpec& expert,
                           const model::Model& model) {
  const bool second = expert.name == "low" && TrainedExperts(job.model()) == 2;
  const std::string& file = second ? job.lora().start_from_low_noise() : job.lora().start_from();
  if (file.empty()) return RandomWeights(job.seed());
  return ReadLoraFile(file, model, LoraOf(job, model.shape()), RandomWeights(job.seed()));
}

}  // namespace

JobWeights::JobWeights(const v1::JobSpec& job, const ExpertSpec& expert, const model::Model& model,
                       const Checkpoint* checkpoint, const std::string& slot, at::Device device) {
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

  if (resumed && !job.checkpoint().allow_changed_inputs()) {
    expected_ = checkpoint->StateOf(expert.name).base_fingerprint();
  }
  source_ = [frozen = fingerprint_.emplace(device).Watch(source_),
             adapters =
                 resumed ? checkpoint->Slot(expert.name, slot) : FirstAdapters(job, expert, model)](
                const model::Parameter& parameter, int64_t begin, int64_t count) {
    const bool adapter = parameter.kind == model::ParameterKind::kAdapter;
    return (adapter ? adapters : frozen)(parameter, begin, count);
  };
}

uint64_t JobWeights::CheckBase(const attention::ProcessGroup& ranks,
                               const std::string& advice) const {
  const uint64_t found = fingerprint_ ? fingerprint_->Finish(ranks) : 0;
  if (expected_ == 0 || found == expected_) return found;
  throw JobError(absl::StrCat("the base weights in ", base_,
                              " are not those that the checkpoint's LoRA learnt on; ", advice));
}

}  // namespace dsv::trainer
