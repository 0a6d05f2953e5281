#include <unistd.h>

#include <filesystem>
#include <iostream>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/system/files.h"
#include "common/system/printable.h"
#include "worker/checkpoint/export.h"
#include "worker/checkpoint/job_weights.h"
#include "worker/commands/commands.h"
#include "worker/commands/moved_model.h"
#include "worker/io/errors.h"

namespace dsv::trainer {
namespace {

namespace fs = std::filesystem;

void WriteExperts(const ExportFlags& flags, const Checkpoint& checkpoint,
                  const ExportTarget& target) {
  const v1::JobSpec job = JobAsItIsNow(checkpoint.state(), flags.source);
  const std::string slot = checkpoint.ChooseSlot(flags.source.weights);
  for (const ExpertSpec& expert : ExpertsOf(job.model())) {
    if (!expert.learns) continue;
    const Exporter exporter(checkpoint.state(), checkpoint.shape(), expert);
    if (target.stem.empty()) exporter.WriteAttention(checkpoint.ReadAttention(expert.name), target);
    if (job.lora().rank() > 0 && !flags.merge_lora) {
      const WeightChanges frozen = checkpoint.ReadFrozenLora(expert.name);
      const std::string missed = exporter.FindChangeDiffusersMisses(frozen);
      if (!missed.empty() && !target.for_comfyui) {
        throw JobError(absl::StrCat(
            "this LoRA inherited changes from lora.start_from, such as one to ", missed,
            ", that diffusers may not apply from a LoRA file; give --merge-lora for a whole model, "
            "or --format comfyui for a LoRA that ComfyUI loads"));
      }
      // Adapters alone can be exported even if their base model is gone.
      exporter.WriteLora(checkpoint.Slot(expert.name, slot), frozen, target);
      continue;
    }
    CheckBaseExists(job, expert);
    const JobWeights weights(job, expert, exporter.model(), &checkpoint, slot, at::kCPU);
    exporter.WriteModel(weights.source(), target);
    weights.CheckBase(attention::ProcessGroup(), kChangedBaseAdvice);
  }
}

// Warns after sparse training, since other programs will run the weights with dense attention.
void WarnIfSparse(const v1::CheckpointState& state) {
  if (!state.has_last_comparison()) return;
  const v1::StepMetrics& last = state.last_comparison();
  std::cerr << "warning: step " << state.step() << " trained with sparse attention. "
            << (last.has_validation_loss()
                    ? absl::StrFormat(
                          "At step %d the validation loss was %.4g with dense attention "
                          "and %.4g with sparse.\n",
                          last.step(), last.validation_loss(), last.sparse_validation_loss())
                    : "What dense attention costs these weights was not measured.\n");
}

std::vector<std::string> MoveFilesOut(const fs::path& from, const fs::path& to) {
  std::vector<std::string> written;
  for (const fs::directory_entry& file : fs::directory_iterator(from)) {
    written.push_back(to / file.path().filename());
    if (fs::exists(written.back()))
      throw JobError(written.back() + " exists; choose another --out");
  }
  for (const fs::path file : written) OrThrow(RenameDurably(from / file.filename(), file));
  fs::remove(from);
  return written;
}

}  // namespace

std::vector<std::string> Export(const ExportFlags& flags) {
  const fs::path out = (fs::absolute(flags.out) / "").lexically_normal().parent_path();
  const bool as_files = out.extension() == ".safetensors";
  if (fs::exists(out) && (as_files || !fs::is_directory(out) || !fs::is_empty(out))) {
    throw JobError(absl::StrCat("--out is ", flags.out, ", which exists; allowed: a new or empty ",
                                "folder, or a new .safetensors file"));
  }
  const Checkpoint checkpoint(flags.source.checkpoint, attention::ProcessGroup());
  if (flags.merge_lora && checkpoint.state().job().lora().rank() == 0) {
    throw JobError("--merge-lora is set, but the job has no LoRA");
  }
  WarnIfSparse(checkpoint.state());
  if (const std::string& helper = checkpoint.state().job().lora().helper();
      !helper.empty() && !flags.merge_lora) {
    std::cerr << "note: this LoRA was trained on top of " << Printable(helper)
              << ", which it does not include.\n";
  }

  const fs::path partial = absl::StrCat(out.string(), ".partial-", getpid());
  OrThrow(CreateFolders(partial));
  try {
    WriteExperts(flags, checkpoint,
                 {.folder = partial,
                  .stem = as_files ? out.stem() : "",
                  .dtype = flags.dtype == "bf16" ? at::kBFloat16 : at::kFloat,
                  .max_file_bytes = flags.max_file_bytes,
                  .for_comfyui = flags.format == "comfyui"});
    if (as_files) return MoveFilesOut(partial, out.parent_path());
    OrThrow(RenameDurably(partial, out));
    return {flags.out};
  } catch (...) {
    std::error_code ignored;
    fs::remove_all(partial, ignored);
    throw;
  }
}

}  // namespace dsv::trainer
