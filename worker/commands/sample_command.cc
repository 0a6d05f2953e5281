#include <ATen/ATen.h>
#include <unistd.h>

#include <filesystem>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/system/files.h"
#include "common/system/log.h"
#include "worker/checkpoint/job_weights.h"
#include "worker/commands/commands.h"
#include "worker/commands/moved_model.h"
#include "worker/engine/device.h"
#include "worker/engine/rank_memory.h"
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

v1::JobSpec JobToSample(const SampleFlags& flags, const Checkpoint& checkpoint) {
  const v1::CheckpointState& state = checkpoint.state();
  v1::JobSpec job = JobAsItIsNow(state, flags.source);
  if (flags.attention == "dense") {
    job.set_attention(v1::ATTENTION_DENSE);
  } else if (job.attention() != v1::ATTENTION_DSV) {
    throw JobError("--attention is dsv, but the job trained dense and has no predictors");
  }
  // bf16 is for a GPU's speed; on most CPUs it is far slower.
  const v1::Precision precision = job.training().precision();
  if (precision == v1::PRECISION_BF16 || precision == v1::PRECISION_FP8)
    job.mutable_training()->clear_precision();
  job.mutable_training()->set_batch_size(1);
  job.clear_parallel();
  job.mutable_parallel()->set_ranks(1);
  job.mutable_parallel()->set_layout(v1::LAYOUT_POLICY_PLANNED);

  v1::SamplesSpec& settings = *job.mutable_samples();
  if (flags.steps) settings.set_denoising_steps(*flags.steps);
  if (flags.guidance) {
    settings.set_guidance(*flags.guidance);
    settings.clear_low_noise_guidance();
  }
  if (flags.low_noise_guidance) settings.set_low_noise_guidance(*flags.low_noise_guidance);
  if (flags.shift) settings.set_shift(*flags.shift);
  if (flags.sampler) settings.set_sampler(*flags.sampler);
  if (flags.negative_prompt) settings.set_negative_prompt(*flags.negative_prompt);
  settings.clear_images();
  settings.clear_last_images();
  if (flags.image) settings.add_images(*flags.image);
  if (flags.last_image) settings.add_last_images(*flags.last_image);
  const Recipe recipe = RecipeOf(job, checkpoint.shape(), !state.data().model().empty());
  FillSamplerDefaults(recipe, settings);
  CheckTakesImages(job, checkpoint.shape(), recipe);
  return job;
}

// The blocks whose weights must wait on the host. Refuses a video that cannot fit.
int64_t FitOnDevice(const RankModelOptions& model, const v1::DataSummary& data,
                    const ClipShape& size, at::Device device) {
  constexpr double kGiB = 1 << 30;
  const ClipShape grid = TokenGrid(model.shape, size);
  planner::JobSize job{model.job, model.shape, grid.frames * grid.height * grid.width};
  const double memory = MeasureDevice({.device = device}, job);
  const double usable = planner::UsableBytes(job, memory);
  const planner::SamplingPlan plan = planner::PlanSampling(job, memory);
  if (plan.bytes <= usable) return plan.streamed_blocks;

  int64_t frames = grid.frames;
  do {
    job.tokens = --frames * grid.height * grid.width;
  } while (frames > 0 && planner::PlanSampling(job, memory).bytes > usable);
  throw JobError(absl::StrFormat(
      "that video needs about %.1f GiB, but %s has %.1f; %s", plan.bytes / kGiB, device.str(),
      usable / kGiB,
      frames == 0
          ? "not one frame of that --size would fit"
          : absl::StrCat("at that --size, --frames ",
                         1 + (frames * model.shape.patch[0] - 1) * data.stride(0), " would fit")));
}

fs::path ExampleClip(const v1::CheckpointState& state, const std::string& purpose) {
  fs::path clip = fs::path(state.job().data()) / state.data().file();
  if (fs::exists(clip)) return clip;
  throw JobError(absl::StrCat(purpose, " needs the clip ", clip.string(), ", which is gone"));
}

Prompt PromptOf(const SampleFlags& flags, const Checkpoint& checkpoint, const v1::JobSpec& job,
                const SamplerOptions& sampler, const Codecs& codecs) {
  const v1::CheckpointState& state = checkpoint.state();
  Prompt prompt;
  if (flags.text_file) {
    prompt = ReadPrompt(*flags.text_file, 0);
  } else {
    const fs::path encoded = absl::StrCat(flags.out, ".prompt-", getpid(), ".safetensors");
    codecs.EncodePrompts({flags.prompt.value_or(state.data().caption())}, sampler.settings,
                         sampler.size, encoded, [] {});
    prompt = ReadPrompt(encoded, 0);
    fs::remove(encoded);
  }
  if (prompt.image.empty() && NeedsImage(job, checkpoint.shape())) {
    if (flags.frames || !flags.size.empty()) {
      throw JobError("the model starts from an image, so --frames and --size need --image");
    }
    TakeImageOfClip(ExampleClip(state, "sampling without --image"), job, checkpoint.shape(),
                    prompt);
  }
  CheckPrompt(prompt, checkpoint.shape(), sampler);
  return prompt;
}

at::Tensor Generate(const SampleFlags& flags, const Checkpoint& checkpoint, const Codecs& codecs,
                    const Mesh& mesh) {
  const v1::CheckpointState& state = checkpoint.state();
  RankModelOptions options{.job = JobToSample(flags, checkpoint),
                           .shape = checkpoint.shape(),
                           .max_tokens = state.data().max_tokens(),
                           .calibration = state.calibration(),
                           .training = false};
  const v1::JobSpec& job = options.job;
  const SamplerOptions sampler{.settings = job.samples(),
                               .size = VideoSize(flags, state.data(), options.shape),
                               .text_tokens = state.data().text_tokens(),
                               .seed = flags.seed};
  options.streamed_blocks = FitOnDevice(options, state.data(), sampler.size, mesh.device);
  const std::string slot = checkpoint.ChooseSlot(flags.source.weights);
  for (const ExpertSpec& expert : ExpertsOf(job.model())) CheckBaseExists(job, expert);
  const Prompt prompt = PromptOf(flags, checkpoint, job, sampler, codecs);

  RankModel model(options, mesh);
  for (Expert& expert : model.experts()) {
    const JobWeights weights(job, expert.spec, *expert.model, &checkpoint, slot, mesh.device);
    expert.weights.Load(weights.source());
    weights.CheckBase(mesh.weights, kChangedBaseAdvice);
    if (job.attention() == v1::ATTENTION_DSV && expert.spec.learns) {
      expert.attention.LoadState(checkpoint.ReadAttention(expert.spec.name));
    }
  }
  LogInfo(model.learners()[0]->attention.Describe());
  return GenerateVideo(model, mesh, prompt, sampler);
}

void CheckMayWrite(const SampleFlags& flags, const fs::path& out) {
  if (fs::is_directory(out))
    throw JobError("--out is the folder " + flags.out + "; allowed: a file");
  for (const fs::path& file : {out, UndecodedFile(out)}) {
    if (flags.overwrite || !fs::exists(file) || IsSample(file)) continue;
    throw JobError(absl::StrCat(file.string(), " exists and is not an earlier sample; choose ",
                                "another --out, or replace it with --overwrite"));
  }
}

}  // namespace

void Sample(const SampleFlags& flags) {
  const fs::path out = fs::absolute(flags.out);
  CheckMayWrite(flags, out);
  const Mesh mesh{.device = OpenDevice(flags.compute.device, flags.compute.threads)};
  const Checkpoint checkpoint(flags.source.checkpoint, mesh.job);
  OrThrow(CreateFolders(out.parent_path()));
  DecodeOptions decoding;
  if (flags.beside) decoding.beside = ExampleClip(checkpoint.state(), "--beside");

  v1::DataSummary data = checkpoint.state().data();
  if (!flags.source.model.empty() && !data.model().empty()) {
    data.set_model(fs::absolute(flags.source.model));
  }
  const Codecs codecs(data, mesh.device);
  const at::Tensor video = Generate(flags, checkpoint, codecs, mesh);
  if (out.extension() == ".safetensors") {
    WriteUndecoded(video, out);
  } else {
    codecs.WriteVideo(video, out, decoding);
  }
}

}  // namespace dsv::trainer
