#include <ATen/ATen.h>

#include <filesystem>

#include "absl/strings/str_cat.h"
#include "common/files.h"
#include "common/log.h"
#include "worker/checkpoint/checkpoint.h"
#include "worker/commands/commands.h"
#include "worker/engine/device.h"
#include "worker/io/errors.h"
#include "worker/sample/codecs.h"
#include "worker/sample/sampler.h"

namespace dsv::trainer {
namespace {

namespace fs = std::filesystem;

// Cells along an axis for `pixels`, of which the first cell covers `first` and the rest `stride`.
int64_t Cells(const std::string& what, int64_t pixels, int64_t first, int64_t stride,
              int64_t patch) {
  const int64_t cells = (pixels - first) / stride + 1;
  if (pixels < first || (pixels - first) % stride != 0 || cells % patch != 0) {
    const int64_t least = first + (patch - 1) * stride;
    const int64_t step = patch * stride;
    throw JobError(absl::StrCat(what, " is ", pixels, "; allowed for this model: ", least, ", ",
                                least + step, ", ", least + 2 * step, " and so on"));
  }
  return cells;
}

ClipShape VideoSize(const SampleFlags& flags, const v1::DataSummary& data,
                    const ModelShape& shape) {
  if (data.shape_size() != 3 || data.stride_size() != 3) {
    throw JobError("the checkpoint does not say what size its clips were");
  }
  ClipShape size = {data.shape(0), data.shape(1), data.shape(2)};
  // A causal VAE gives the first frame a latent of its own.
  if (flags.frames)
    size.frames = Cells("--frames", *flags.frames, 1, data.stride(0), shape.patch[0]);
  if (!flags.size.empty()) {
    size.height =
        Cells("the height", flags.size[1], data.stride(1), data.stride(1), shape.patch[1]);
    size.width = Cells("the width", flags.size[0], data.stride(2), data.stride(2), shape.patch[2]);
  }
  return size;
}

Prompt PromptOf(const SampleFlags& flags, const Checkpoint& checkpoint, const Codecs& codecs) {
  const int64_t text_width = checkpoint.shape().text_dim;
  if (flags.text_file) return codecs.ReadPrompt(*flags.text_file, 0, text_width);
  const fs::path encoded = flags.out + ".prompt.safetensors";
  codecs.EncodePrompts({flags.prompt.value_or(checkpoint.state().data().caption())}, encoded);
  Prompt prompt = codecs.ReadPrompt(encoded, 0, text_width);
  fs::remove(encoded);
  return prompt;
}

at::Tensor Generate(const SampleFlags& flags, const Checkpoint& checkpoint, const Codecs& codecs,
                    const Ranks& ranks) {
  const v1::CheckpointState& state = checkpoint.state();
  RankModelOptions options{.job = state.job(),
                           .shape = checkpoint.shape(),
                           .max_tokens = state.data().max_tokens(),
                           .calibration = state.calibration(),
                           .training = false};
  v1::JobSpec& job = options.job;
  const bool sparse = flags.attention == "dsv";
  if (sparse && job.attention() != v1::ATTENTION_DSV) {
    throw JobError("--attention is dsv, but the job trained dense and has no predictors");
  }
  if (!sparse) job.set_attention(v1::ATTENTION_DENSE);
  // bf16 is for a GPU's speed; on most CPUs it is far slower.
  if (job.training().precision() == v1::PRECISION_BF16) job.mutable_training()->clear_precision();
  const SamplerOptions sampler{
      .size = VideoSize(flags, state.data(), options.shape),
      .steps = flags.steps.value_or(job.samples().denoising_steps()),
      .guidance =
          flags.guidance.value_or(job.samples().has_guidance() ? job.samples().guidance() : 5),
      .timestep_shift = flags.shift.value_or(job.training().timestep_shift()),
      .seed = flags.seed};
  const std::string slot = checkpoint.ChooseSlot(flags.source.weights);
  const Prompt prompt = PromptOf(flags, checkpoint, codecs);

  RankModel model(options, ranks);
  Fill(model.weights.WeightSlices(), checkpoint.Weights(slot, job, model.wan.parameters()));
  if (sparse) model.attention.LoadState(checkpoint.ReadAttention());
  LogInfo(model.attention.Describe());
  return GenerateVideo(model, ranks, prompt, sampler);
}

}  // namespace

void Sample(const SampleFlags& flags) {
  const Ranks ranks{.device = OpenDevice(flags.compute.device, flags.compute.threads)};
  const Checkpoint checkpoint(flags.source.checkpoint, ranks.job);
  const v1::CheckpointState& state = checkpoint.state();
  const fs::path out = fs::absolute(flags.out);
  OrThrow(CreateFolders(out.parent_path()));
  const fs::path clip = fs::path(state.job().data()) / state.data().file();
  if (flags.beside && !fs::exists(clip)) {
    throw JobError(absl::StrCat("--beside needs the clip ", clip.string(), ", which is gone"));
  }

  const Codecs codecs(state.data(), ranks.device);
  const at::Tensor video = Generate(flags, checkpoint, codecs, ranks);
  if (out.extension() == ".safetensors") {
    WriteSafetensors(out, {{"video", video}});
  } else {
    codecs.WriteVideo(video, out, flags.beside ? std::optional(clip) : std::nullopt);
  }
}

}  // namespace dsv::trainer
